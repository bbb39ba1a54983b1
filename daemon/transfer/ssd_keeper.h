#pragma once

#include <string>
#include <thread>
#include <vector>

#include "daemon/transfer/driver.h"

namespace kvtier::daemon {

// Keeps the SSD's store open, on a thread of its own, so that no state of the disk holds up the
// daemon. A store that cannot be opened is tried again. One that is no longer intact is closed and
// opened anew, as after a crash: what its index had committed comes back, and what RAM holds is
// written again. In between, the tier is out of service.
//
// Thread-safe.
class SsdKeeper {
 public:
  // The driver must have a store. Returns once the first try to open it has ended, or has stood
  // still for `patience`.
  SsdKeeper(Driver& driver, std::vector<std::string> directories, Duration patience);

  // Leaves the store as it is. Fails if the thread is still waiting for the disk at the deadline;
  // the destructor would then wait too.
  absl::Status Stop(Time deadline);

 private:
  enum class Stage { kFirstTry, kRunning, kStopped };

  void Run(const std::stop_token& stop);
  absl::Status Attach(const std::stop_token& stop);
  // Returns OK only for a stop.
  absl::Status Watch(const std::stop_token& stop);
  void Close(const std::stop_token& stop);
  void Reach(Stage stage);
  bool Await(Stage stage, Time deadline);

  Driver& driver_;
  SsdStore& store_;
  const std::vector<std::string> directories_;
  const Duration patience_;
  Mutex mutex_;
  Condition changed_;
  Stage stage_ ABSL_GUARDED_BY(mutex_) = Stage::kFirstTry;
  std::atomic<bool> was_missed_ = false;  // The log has said that the tier is out of service.
  std::jthread thread_;
};

}  // namespace kvtier::daemon
