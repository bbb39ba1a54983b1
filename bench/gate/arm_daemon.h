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
  // Waits until the daemon has allocated its RAM tier. Its time is counted from then on.
  absl::Status AwaitIdle();
  // Stop sends SIGTERM, and Crash SIGKILL. Both first let queued writes finish, and add the
  // daemon's counts to `counters`. Stop also flushes the segments that the policy had kept off the
  // SSD.
  absl::Status Stop(Counters& counters);
  absl::Status Crash(Counters& counters);

  absl::Status Flush() const;
  absl::Status Collect(Counters& counters) const;
  // Freezes the daemon, calls `meanwhile`, and kills the daemon 200 ms into that call.
  void HangAndDie(const std::function<void()>& meanwhile);

  // Flips a bit in each page of the later half of the SSD's data, which leaves a head to restore.
  // The daemon must have been stopped.
  absl::Status DamageSsd() const;

  // An error if the daemon has ended by itself or has failed to start.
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
