#include "bench/gate/runs.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <thread>

#include "absl/strings/ascii.h"
#include "absl/strings/str_replace.h"
#include "base/errors.h"
#include "base/posix.h"
#include "bench/harness/process.h"

namespace kvtier::bench::gate {
namespace {

// A call can fail a moment before the daemon's exit shows.
constexpr std::chrono::milliseconds kTimeToExit{200};

class Script {
 public:
  Script(const Cell& cell, Engine& engine, ArmDaemon& daemon, Run& run)
      : cell_(cell), engine_(engine), daemon_(daemon), run_(run) {}

  absl::Status Play() {
    if (run_.trial == Trial::kCorruption) return Corruption();
    if (run_.trial == Trial::kFallback) return Fallback();
    return run_.arm == Arm::kCold ? Cold() : Timed();
  }

 private:
  absl::Status Cold() {
    KVTIER_RETURN_IF_ERROR(engine_.Attach(""));
    KVTIER_RETURN_IF_ERROR(Serve(0, cell_.warmup));
    return Serve(cell_.warmup, cell_.workload.requests);
  }

  absl::Status Timed() {
    KVTIER_RETURN_IF_ERROR(StartAndSettle());
    KVTIER_RETURN_IF_ERROR(Serve(0, cell_.warmup));
    if (cell_.restart != Restart::kNone) {
      KVTIER_RETURN_IF_ERROR(cell_.restart == Restart::kClean ? daemon_.Stop(run_.daemon)
                                                              : daemon_.Crash(run_.daemon));
      KVTIER_RETURN_IF_ERROR(StartAndSettle());
    }
    KVTIER_RETURN_IF_ERROR(Serve(cell_.warmup, cell_.workload.requests));
    return daemon_.Crash(run_.daemon);
  }

  absl::Status Corruption() {
    KVTIER_RETURN_IF_ERROR(Start());
    KVTIER_RETURN_IF_ERROR(Serve(0, 1));
    KVTIER_RETURN_IF_ERROR(daemon_.Stop(run_.daemon));
    KVTIER_RETURN_IF_ERROR(daemon_.DamageSsd());
    KVTIER_RETURN_IF_ERROR(Start());
    KVTIER_RETURN_IF_ERROR(Serve(0, 1));
    return daemon_.Crash(run_.daemon);
  }

  // The engine keeps its client, which has to find the new daemon by itself.
  absl::Status Fallback() {
    KVTIER_RETURN_IF_ERROR(Start());
    KVTIER_RETURN_IF_ERROR(Serve(0, 1));
    KVTIER_RETURN_IF_ERROR(daemon_.Flush());
    KVTIER_RETURN_IF_ERROR(daemon_.Collect(run_.daemon));
    absl::Status served;
    daemon_.HangAndDie([&] { served = Serve(0, 1); });
    KVTIER_RETURN_IF_ERROR(served);
    KVTIER_RETURN_IF_ERROR(daemon_.Start());
    KVTIER_RETURN_IF_ERROR(Serve(0, 1));
    return daemon_.Crash(run_.daemon);
  }

  absl::Status Start() {
    KVTIER_RETURN_IF_ERROR(daemon_.Start());
    return engine_.Attach(daemon_.runtime_dir());
  }

  absl::Status StartAndSettle() {
    KVTIER_RETURN_IF_ERROR(Start());
    return daemon_.AwaitIdle();
  }

  absl::Status Serve(uint64_t first, uint64_t end) {
    KVTIER_ASSIGN_OR_RETURN(Batch batch, engine_.Serve(first, end));
    run_.batches.push_back(std::move(batch));
    return absl::OkStatus();
  }

  const Cell& cell_;
  Engine& engine_;
  ArmDaemon& daemon_;
  Run& run_;
};

absl::Status PerformIn(const TempDir& dir, const Cell& cell, Engine& engine, DaemonSpec spec,
                       Run& run) {
  ArmDaemon daemon(std::move(spec), dir);
  absl::Status status = Script(cell, engine, daemon, run).Play();
  if (!status.ok()) {
    std::this_thread::sleep_for(kTimeToExit);
    // Ctrl-C reaches the daemon too.
    run.daemon_failed = CheckInterrupt().ok() && !daemon.Failure().ok();
    if (run.daemon_failed) status = daemon.Failure();
  }
  status.Update(engine.Attach(""));
  return status;
}

}  // namespace

void Perform(const Cell& cell, Engine& engine, DaemonSpec daemon, const TempDir& scratch,
             Run& run) {
  // However small the cell's SSD tier is, the fault checks need a stored prompt to damage.
  if (run.trial != Trial::kTimed) {
    daemon.ssd = std::max(daemon.ssd, engine.facts().first_request_kv * 2 + MiB(16));
  }
  {
    const absl::StatusOr<TempDir> dir = TempDir::Create(scratch.path());
    const absl::Status status =
        dir.ok() ? PerformIn(*dir, cell, engine, std::move(daemon), run) : dir.status();
    const std::string place = dir.ok() ? dir->path() : scratch.path();
    const auto tidy = [&](std::string text) {
      absl::RemoveExtraAsciiWhitespace(&text);
      return absl::StrReplaceAll(text, {{place, "DIR"}});
    };
    if (!status.ok()) run.error = tidy(std::string(Message(status)));
    for (Batch& batch : run.batches) {
      for (RequestSample& request : batch.requests) request.fault = tidy(request.fault);
    }
  }
  // So that the file system frees this run's files now, and not during the next one.
  fsync(UniqueFd(open(scratch.path().c_str(), O_RDONLY | O_CLOEXEC)).get());
}

std::array<Arm, kArms.size()> OrderOf(uint64_t repeat) {
  std::array order = kArms;
  std::rotate(order.begin(), order.begin() + repeat / 2 % order.size(), order.end());
  if (repeat % 2 == 1) std::ranges::reverse(order);
  return order;
}

}  // namespace kvtier::bench::gate
