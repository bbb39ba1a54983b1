// One tenant's p99 restore while another tenant floods the daemon, against its p99 alone.
#include <atomic>
#include <future>
#include <thread>

#include "base/errors.h"
#include "bench/harness/payload.h"
#include "bench/harness/statistics.h"
#include "bench/harness/worker.h"
#include "bench/speed/speed.h"

namespace kvtier::bench {
namespace {

constexpr uint32_t kSegmentsOfAPrompt = 16;
constexpr size_t kFloodWorkers = 8;
// In prompts. The quiet tenant goes round more than RAM holds, so each of its restores needs the
// SSD.
constexpr size_t kRamPrompts = 16;
constexpr size_t kQuietPrompts = 20;
constexpr size_t kPromptsOfAFloodWorker = 4;
constexpr size_t kSsdPrompts = 128;
// The quiet tenant pauses between requests. One that never did would be a flood itself, and get
// half.
constexpr std::chrono::milliseconds kPauseOfQuietTenant{20};

enum class Flood : uint8_t { kRamRestores, kSsdRestores, kPublishes };

std::string_view NameOf(Flood flood) {
  return NameFrom(flood, {"RAM restores", "SSD restores", "publishes"});
}

// A worker of one tenant, with memory for one prompt.
struct TenantWorker {
  absl::Status Start(const std::string& tenant, Bytes segment) {
    KVTIER_ASSIGN_OR_RETURN(
        worker.space,
        worker.client.Open({.model = "bench", .tenant = tenant, .shape = {Tokens(256)}}));
    KVTIER_ASSIGN_OR_RETURN(memory, SharedMemory::Create(segment * kSegmentsOfAPrompt));
    KVTIER_ASSIGN_OR_RETURN(
        const Region region,
        worker.client.Register({memory->buffer()},
                               {kSegmentsOfAPrompt, {{.block_stride = segment, .run = segment}}}));
    for (uint32_t position = 0; position < kSegmentsOfAPrompt; ++position)
      placements.push_back({position, 0, region, {.blocks = {position}}});
    return absl::OkStatus();
  }
  absl::Status Publish(uint64_t prompt) {
    return worker.Publish(NumberedChain(prompt, kSegmentsOfAPrompt), placements);
  }
  absl::Status LoadFromAnyTier(uint64_t prompt) {
    const Lease lease = worker.Acquire(NumberedChain(prompt, kSegmentsOfAPrompt));
    return CheckComplete(worker.client.Load(lease, placements, {.timeout = kAmpleTime}).Wait(),
                         kSegmentsOfAPrompt);
  }

  Worker worker;
  std::optional<SharedMemory> memory;
  std::vector<Placement> placements;
};

class TwoTenants {
 public:
  TwoTenants(TempDir dir, Bytes segment) : dir_(std::move(dir)), segment_(segment) {}

  absl::Status Start() {
    const Bytes prompt = segment_ * kSegmentsOfAPrompt;
    KVTIER_ASSIGN_OR_RETURN(
        daemon_,
        DaemonProcess::Start(dir_ / "run", {"--ram", SizeFlag(prompt * kRamPrompts), "--ssd",
                                            SizeFlag(prompt * kSsdPrompts), "--ssd-dir",
                                            dir_ / "ssd", "--policy", "lru"}));
    for (size_t i = 0; i <= kFloodWorkers; ++i) {
      workers_.emplace_back(new TenantWorker{Worker({.runtime_dir = dir_ / "run"})});
      KVTIER_RETURN_IF_ERROR(workers_.back()->Start(i == 0 ? "quiet" : "flood", segment_));
      for (size_t own = 0; own < (i == 0 ? kQuietPrompts : kPromptsOfAFloodWorker); ++own) {
        FillPayload("prompt", next_prompt_, workers_.back()->memory->bytes());
        KVTIER_RETURN_IF_ERROR(workers_.back()->Publish(next_prompt_++));
      }
    }
    return daemon_->AwaitIdle().status();
  }

  absl::StatusOr<Sample> TimeRestores(Tier tier, std::optional<Flood> flood, size_t count) {
    KVTIER_RETURN_IF_ERROR(daemon_->admin.Settle());
    // Brings the one prompt into RAM, or pushes the next ones out.
    for (size_t i = 0; i < (tier == Tier::kRam ? 1 : kRamPrompts); ++i)
      KVTIER_RETURN_IF_ERROR(workers_.front()->LoadFromAnyTier(NextQuietPrompt(tier)));
    std::atomic<bool> stop = false;
    std::vector<std::future<absl::Status>> running;
    for (size_t i = 0; flood && i < kFloodWorkers; ++i)
      running.push_back(
          std::async(std::launch::async, [&, i] { return RunFlood(*flood, i, stop); }));
    absl::StatusOr<Sample> sample = RestoreInTurn(tier, count);
    stop = true;
    for (std::future<absl::Status>& worker : running) KVTIER_RETURN_IF_ERROR(worker.get());
    return sample;
  }

 private:
  uint64_t NextQuietPrompt(Tier tier) { return tier == Tier::kRam ? 0 : turn_++ % kQuietPrompts; }

  absl::StatusOr<Sample> RestoreInTurn(Tier tier, size_t count) {
    TenantWorker& quiet = *workers_.front();
    std::vector<double> times;
    uint64_t prompt = 0;
    while (times.size() < count) {
      KVTIER_RETURN_IF_ERROR(CheckInterrupt());
      prompt = NextQuietPrompt(tier);
      const KeyChain keys = NumberedChain(prompt, kSegmentsOfAPrompt);
      std::this_thread::sleep_for(kPauseOfQuietTenant);
      const Time start = Clock::now();
      KVTIER_RETURN_IF_ERROR(quiet.worker.Load(keys, tier, quiet.placements));
      times.push_back(Seconds(Clock::now() - start));
    }
    if (!IsPayload("prompt", prompt, quiet.memory->bytes()))
      return Error(Code::kDataLoss, "prompt {} was not restored right", prompt);
    return Sample{Quantile(times, 0.99)};
  }

  absl::Status RunFlood(Flood flood, size_t number, const std::atomic<bool>& stop) {
    TenantWorker& worker = *workers_[1 + number];
    absl::Status status;
    for (size_t round = 0; status.ok() && !stop; ++round) {
      const size_t own = flood == Flood::kRamRestores
                             ? 0
                             : number * kPromptsOfAFloodWorker + round % kPromptsOfAFloodWorker;
      status = flood == Flood::kPublishes ? worker.Publish(next_prompt_++)
                                          : worker.LoadFromAnyTier(kQuietPrompts + own);
    }
    return status;
  }

  const TempDir dir_;
  const Bytes segment_;
  std::optional<DaemonProcess> daemon_;
  std::vector<std::unique_ptr<TenantWorker>> workers_;  // The quiet tenant's is the first.
  std::atomic<uint64_t> next_prompt_ = 0;
  uint64_t turn_ = 0;
};

}  // namespace

absl::Status MeasureFlood(const TempDir& parent, const SpeedOptions& options, SpeedReport& report) {
  KVTIER_ASSIGN_OR_RETURN(TempDir dir, TempDir::Create(parent.path()));
  const Bytes segment = options.prefix / 512;
  TwoTenants tenants(std::move(dir), segment);
  KVTIER_RETURN_IF_ERROR(tenants.Start());
  // The publishes come last, because they evict the prompts that the flood restores.
  for (const Flood flood : {Flood::kRamRestores, Flood::kSsdRestores, Flood::kPublishes}) {
    for (const Tier tier : {Tier::kRam, Tier::kSsd}) {
      KVTIER_RETURN_IF_ERROR(report.Add(
          {.name = std::string(kBesideFlood),
           .segment = segment,
           .is_latency = true,
           .is_cost = true,
           .variant = fmt::format("{} beside {}", Name(tier), NameOf(flood))},
          [&] { return tenants.TimeRestores(tier, flood, options.steps); },
          [&] { return tenants.TimeRestores(tier, std::nullopt, options.steps); }));
    }
  }
  return absl::OkStatus();
}

}  // namespace kvtier::bench
