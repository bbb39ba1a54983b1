#pragma once

#include <thread>

#include "daemon/transfer/driver.h"

namespace kvtier::daemon {

// Keeps one store open, on a thread of its own, so that no state of its disk holds up the daemon or
// another store. A store that cannot be opened is tried again. A store whose files are no longer
// intact is closed and opened anew, as after a crash: what its index had committed comes back, and
// what RAM holds is written again. In between, the store is out of service.
//
// After a tenant's clear, this thread erases what the tenant left in the files. That also covers a
// clear that a crash interrupted, or that was made while the store was away.
//
// Thread-safe.
class StoreKeeper {
 public:
  // The store stays closed while `may_open` fails.
  StoreKeeper(Driver& driver, StoreRunner& store, const SsdConfig& config,
              std::function<absl::Status()> may_open);

  // Returns once the first try to open the store has ended, or has stood still for `longest_wait`.
  // Converting a striped store counts as standing still, since that can take minutes.
  void AwaitFirstTry(Duration longest_wait);
  // Leaves the store as it is. Fails if the thread is still waiting for the disk at the deadline;
  // the destructor would then wait too.
  absl::Status Stop(Time deadline);

 private:
  enum class Stage { kFirstTry, kRunning, kStopped };

  void Run(const std::stop_token& stop);
  absl::Status Convert(const std::stop_token& stop);
  absl::Status Attach(const std::stop_token& stop);
  // Returns OK only for a stop.
  absl::Status Watch(const std::stop_token& stop);
  void EraseClearedTenants(const std::stop_token& stop);
  void Close(const std::stop_token& stop);
  void Reach(Stage stage);
  bool Await(Stage stage, Time deadline);

  Driver& driver_;
  StoreRunner& store_;
  const SsdConfig config_;
  const std::function<absl::Status()> may_open_;
  const Time started_ = Clock::now();
  Time next_erasure_;
  Duration erasure_pause_{};
  Mutex mutex_;
  Condition changed_;
  Stage stage_ ABSL_GUARDED_BY(mutex_) = Stage::kFirstTry;
  std::atomic<bool> was_missed_ = false;  // The log has said that the store is out of service.
  std::atomic<bool> converting_ = false;
  std::jthread thread_;
};

}  // namespace kvtier::daemon
