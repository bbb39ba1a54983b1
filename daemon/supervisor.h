#pragma once

#include <ctime>
#include <string>
#include <thread>

#include "base/mutex.h"

namespace kvtier::daemon {

class Daemon;

// Keeps systemd informed through $NOTIFY_SOCKET, and does nothing without it. The start's timeout
// is extended while the starting thread makes progress. Once the daemon serves, the watchdog is fed
// only after Daemon::CheckAlive has passed, and the status line is kept fresh.
//
// Thread-safe.
class Supervisor {
 public:
  // Call it on the thread that starts the daemon.
  Supervisor();
  // Waits for a check that is under way.
  ~Supervisor();

  // Reports that the start is complete. `daemon` must outlive this object.
  void Serving(Daemon& daemon);
  void Reloading();
  void Reloaded(const Daemon& daemon);
  // Asks systemd to allow `time` for the stop. Nothing is reported afterwards.
  void Stopping(Duration time);
  // For a start that has failed. Nothing is reported afterwards.
  void Failed(std::string_view reason);

 private:
  void ExtendStart(clockid_t starter);
  void Watch();
  // Sleeps for `time`. Returns false, at once, when reporting has ended.
  bool Pause(Duration time);
  void Notify(const std::string& lines) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  std::string StatusLine() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  Mutex mutex_;
  Condition changed_;
  Daemon* daemon_ ABSL_GUARDED_BY(mutex_) = nullptr;
  bool ended_ ABSL_GUARDED_BY(mutex_) = false;
  std::string state_ ABSL_GUARDED_BY(mutex_) = "starting";
  std::jthread thread_;
};

}  // namespace kvtier::daemon
