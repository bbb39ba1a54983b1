#include <algorithm>
#include <csignal>
#include <thread>

#include "base/errors.h"
#include "base/size_text.h"
#include "bench/gpu/checks.h"
#include "bench/harness/device_bytes.h"

namespace kvtier::bench {
namespace {

constexpr size_t kLoads = 2;
constexpr size_t kPublishes = 2;
constexpr size_t kCaches = kLoads + kPublishes;
constexpr Prompt kLoaded;
constexpr std::string_view kPublished = "published";
// A signal can come too late to cut a transfer short.
constexpr int kMostAttempts = 10;
constexpr std::chrono::seconds kTimeoutOfStopped{1};
constexpr std::chrono::seconds kGrace{20};

Bytes RamFor(const GpuOptions& options) { return options.checked() * 6; }

Prompt PublishedIn(uint64_t round, size_t index) {
  return {100 + round * kPublishes + index, kPublished};
}

absl::Status Prepare(const Engine& engine) {
  for (size_t index = 0; index < kCaches; ++index)
    KVTIER_RETURN_IF_ERROR(engine.cache(index).Fill(index < kLoads ? "stale" : kPublished));
  return absl::OkStatus();
}

// Loads and publishes that run at once, each with a cache of its own.
class Traffic {
 public:
  Traffic(Engine& engine, uint64_t round, Duration timeout)
      : engine_(engine), round_(round), lease_(engine.Acquire(kLoaded)) {
    for (size_t index = 0; index < kLoads; ++index)
      loads_.push_back(engine.StartLoad(lease_, engine.cache(index), timeout, /*by_layer=*/true));
    for (size_t index = 0; index < kPublishes; ++index) {
      publishes_.push_back(
          engine.StartPublish(PublishedIn(round, index), engine.cache(kLoads + index), timeout));
    }
  }

  // Leaves a stream waiting for the daemon's copies. Only the direct path does that.
  void MakeStreamWait() const {
    loads_[0].AwaitLayer(engine_.cache().layers() - 1, engine_.cache().stream());
  }

  // Gives how many ended short.
  size_t Wait() const {
    const size_t length = engine_.cache().length();
    return std::ranges::count_if(
               loads_, [&](const auto& load) { return load.Wait().valid_length < length; }) +
           std::ranges::count_if(publishes_,
                                 [](const auto& publish) { return !publish.Wait().status.ok(); });
  }

  absl::Status CheckStreamsDrain() const {
    for (size_t index = 0; index < kCaches; ++index) {
      const PagedCache& cache = engine_.cache(index);
      KVTIER_USE_DEVICE(cache.device());
      KVTIER_RETURN_IF_ERROR(Within("an engine's stream was left waiting", Eventually([&] {
                                      return KVTIER_CUDA(StreamQuery, cache.stream());
                                    })));
    }
    return absl::OkStatus();
  }

  absl::Status OverwriteSources() const {
    for (size_t index = kLoads; index < kCaches; ++index) {
      KVTIER_RETURN_IF_ERROR(engine_.cache(index).Fill("reused"));
      KVTIER_RETURN_IF_ERROR(engine_.cache(index).Drain());
    }
    return absl::OkStatus();
  }

  // Compares what the loads called valid, and then reuses their blocks.
  absl::Status CheckAndReuseTargets() const {
    for (size_t index = 0; index < kLoads; ++index) {
      if (!loads_[index].BlocksAreFree(kGrace))
        return absl::InternalError("a load never gave its blocks back");
      PagedCache& cache = engine_.cache(index);
      KVTIER_RETURN_IF_ERROR(cache.Check(kLoaded.content, loads_[index].Wait().valid_length));
      KVTIER_RETURN_IF_ERROR(cache.Fill("reused"));
    }
    return absl::OkStatus();
  }

  // Once the daemon is idle.
  absl::Status CheckNothingCameLate() const {
    for (size_t index = 0; index < kLoads; ++index) {
      PagedCache& cache = engine_.cache(index);
      KVTIER_RETURN_IF_ERROR(Within("after reuse", cache.Check("reused", cache.length())));
    }
    for (size_t index = 0; index < kPublishes; ++index)
      KVTIER_RETURN_IF_ERROR(engine_.CheckStored(PublishedIn(round_, index)).status());
    return absl::OkStatus();
  }

 private:
  Engine& engine_;
  const uint64_t round_;
  const Lease lease_;
  std::vector<PendingLoad> loads_;
  std::vector<PendingPublish> publishes_;
};

absl::Status AwaitIdle(const Rig& rig) {
  return rig.AwaitStatus("the daemon never ended the transfers", [](const v1::StatusReply& status) {
    return status.loads() == 0 && status.holds() == 0;
  });
}

// The driver keeps a little for itself, but less than any of the caches.
absl::Status AwaitFreeMemory(const Rig& rig, Bytes before, const GpuOptions& options) {
  return Eventually([&]() -> absl::Status {
    KVTIER_ASSIGN_OR_RETURN(const Bytes now, FreeDeviceMemory(rig.device()));
    return now + options.checked() / 2 >= before
               ? absl::OkStatus()
               : Error(Code::kInternal,
                       "{} of device memory did not come back, or another program took it",
                       FormatSize(before - now));
  });
}

// Gives how long the load took.
absl::StatusOr<Duration> CheckServes(const Rig& rig, Engine& engine, const Prompt& prompt) {
  KVTIER_RETURN_IF_ERROR(Eventually([&] { return engine.Acquire(prompt).status(); }));
  if (engine.Acquire(prompt).length() == 0) KVTIER_RETURN_IF_ERROR(engine.Store(prompt));
  KVTIER_RETURN_IF_ERROR(engine.Restore(prompt, Tier::kRam));
  KVTIER_RETURN_IF_ERROR(rig.ConfirmPath(engine, rig.setup().piece).status());
  const Time start = Clock::now();
  KVTIER_RETURN_IF_ERROR(engine.Load(prompt, Tier::kRam));
  return Clock::now() - start;
}

// Gives how many transfers the signal cut short. Each attempt sends it sooner.
absl::StatusOr<size_t> SignalDuringTraffic(Rig& rig, Engine& engine, int signal, int attempt,
                                           const GpuOptions& options) {
  KVTIER_ASSIGN_OR_RETURN(const Duration one_load, CheckServes(rig, engine, kLoaded));
  KVTIER_RETURN_IF_ERROR(Prepare(engine));
  KVTIER_RETURN_IF_ERROR(engine.cache(kCaches - 1).Drain());
  const Traffic traffic(engine, attempt,
                        signal == SIGSTOP ? Duration(kTimeoutOfStopped) : kAmpleTime);
  if (rig.ExpectedPath(rig.setup().piece) == "direct" && attempt < kMostAttempts / 2) {
    traffic.MakeStreamWait();
  } else {
    std::this_thread::sleep_for(one_load / (1 << attempt));
  }
  rig.daemon().process.Signal(signal);
  const size_t cut_short = traffic.Wait();
  KVTIER_RETURN_IF_ERROR(traffic.CheckStreamsDrain());
  KVTIER_RETURN_IF_ERROR(traffic.OverwriteSources());
  if (signal == SIGSTOP) rig.daemon().process.Signal(SIGCONT);
  KVTIER_RETURN_IF_ERROR(traffic.CheckAndReuseTargets());
  if (signal == SIGKILL) KVTIER_RETURN_IF_ERROR(rig.StartDaemon(RamFor(options)));
  KVTIER_RETURN_IF_ERROR(AwaitIdle(rig));
  KVTIER_RETURN_IF_ERROR(Eventually([&] { return engine.Acquire(kLoaded).status(); }));
  KVTIER_RETURN_IF_ERROR(traffic.CheckNothingCameLate());
  return cut_short;
}

}  // namespace

absl::StatusOr<std::string> CheckSignalledDaemon(Rig& rig, const GpuOptions& options, int signal) {
  KVTIER_ASSIGN_OR_RETURN(const Bytes free_before, FreeDeviceMemory(rig.device()));
  KVTIER_RETURN_IF_ERROR(rig.StartDaemon(RamFor(options)));
  KVTIER_ASSIGN_OR_RETURN(auto engine, rig.NewEngine(options.checked(), kCaches));
  size_t cut_short = 0;
  for (int attempt = 0; cut_short == 0; ++attempt) {
    if (attempt == kMostAttempts) return absl::InternalError("no signal came during a transfer");
    KVTIER_ASSIGN_OR_RETURN(cut_short, SignalDuringTraffic(rig, *engine, signal, attempt, options));
  }
  KVTIER_RETURN_IF_ERROR(Within("afterwards", CheckServes(rig, *engine, {2, "later"}).status()));
  engine.reset();
  rig.KillDaemon();
  KVTIER_RETURN_IF_ERROR(AwaitFreeMemory(rig, free_before, options));
  return fmt::format("{} of {} transfers were cut short", cut_short, kCaches);
}

// It writes a byte for each round that it has finished.
absl::Status TransferUntilKilled(const Rig& rig, const GpuOptions& options) {
  KVTIER_ASSIGN_OR_RETURN(const auto engine, rig.NewEngine(options.checked(), kCaches));
  KVTIER_RETURN_IF_ERROR(Prepare(*engine));
  for (uint64_t round = 0; Traffic(*engine, round, kAmpleTime).Wait() == 0; ++round) {
    std::fputc('.', stdout);
    std::fflush(stdout);
  }
  return absl::InternalError("a transfer ended short");
}

absl::StatusOr<std::string> CheckKilledWorker(Rig& rig, const GpuOptions& options,
                                              const std::string& victim_part) {
  KVTIER_RETURN_IF_ERROR(rig.StartDaemon(RamFor(options)));
  KVTIER_ASSIGN_OR_RETURN(const auto survivor, rig.NewEngine(options.checked()));
  KVTIER_RETURN_IF_ERROR(CheckServes(rig, *survivor, kLoaded).status());
  KVTIER_ASSIGN_OR_RETURN(const Bytes free_before, FreeDeviceMemory(rig.device()));

  KVTIER_ASSIGN_OR_RETURN(Process victim,
                          Process::Start(CommandFor(victim_part, rig.dir(), options)));
  while (victim.out().empty() && !victim.Poll())
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
  const absl::Status busy =
      rig.AwaitStatus("the worker to be killed never loads", [&](const v1::StatusReply& status) {
        return status.loads() > 0 || victim.Poll().has_value();
      });
  victim.Signal(SIGKILL);
  if (victim.Wait() != 128 + SIGKILL)
    return Error(Code::kInternal, "the worker failed by itself: {}", victim.LastErrorLine());
  KVTIER_RETURN_IF_ERROR(busy);
  const Time killed = Clock::now();

  KVTIER_RETURN_IF_ERROR(
      rig.AwaitStatus("the daemon still counts the dead worker",
                      [](const v1::StatusReply& status) { return status.workers() == 1; }));
  KVTIER_RETURN_IF_ERROR(AwaitIdle(rig));
  KVTIER_RETURN_IF_ERROR(AwaitFreeMemory(rig, free_before, options));
  const Duration until_free = Clock::now() - killed;
  const size_t last_round = victim.out().size();
  for (size_t index = 0; index < kPublishes; ++index) {
    for (const size_t round : {last_round - 1, last_round})
      KVTIER_RETURN_IF_ERROR(survivor->CheckStored(PublishedIn(round, index)).status());
  }
  KVTIER_RETURN_IF_ERROR(Within("afterwards", CheckServes(rig, *survivor, {2, "later"}).status()));
  return fmt::format("its device memory was back after {:.2f} s", Seconds(until_free));
}

}  // namespace kvtier::bench
