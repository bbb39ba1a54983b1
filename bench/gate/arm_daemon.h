#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "bench/gate/samples.h"
#include "bench/harness/temp_dir.h"

namespace kvtier::bench {
struct DaemonProcess;
}

namespace kvtier::bench::gate {

struct DaemonSpec {
  std::string binary;
  std::vector<std::string> flags;
  Bytes ram;
  Bytes ssd;  // Zero for no SSD tier.
};

// One run's daemon, in a directory of its own, through any number of restarts.
class ArmDaemon {
 public:
  ArmDaemon(DaemonSpec spec, TempDir dir);
  ~ArmDaemon();

  absl::Status Start();
  // Waits until it has allocated its RAM tier, and counts time from then on.
  absl::Status AwaitIdle();
  // Both first let queued writes finish, and add what it has counted to `counters`. A clean stop
  // also writes what the policy was holding back.
  absl::Status Stop(Counters& counters);
  absl::Status Crash(Counters& counters);

  absl::Status Flush() const;
  absl::Status Collect(Counters& counters) const;
  // It stops answering, and is killed a moment later. `meanwhile` runs from the first on.
  void HangAndDie(const std::function<void()>& meanwhile);

  // Flips a bit in each page of the later half of the SSD's data, which leaves a head to restore.
  // It must be stopped.
  absl::Status DamageSsd() const;

  // Why, if it has ended or failed to start without being told to.
  absl::Status Failure();

  std::string runtime_dir() const { return dir_ / "run"; }

 private:
  const DaemonSpec spec_;
  const TempDir dir_;
  std::unique_ptr<DaemonProcess> running_;
  absl::Status failure_;
  Time ready_;
  Duration cpu_when_ready_{};
};

}  // namespace kvtier::bench::gate
