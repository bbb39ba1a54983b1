#pragma once

#include <atomic>
#include <string>
#include <vector>

#include "base/mutex.h"
#include "daemon/config.h"
#include "daemon/telemetry/reloaded.h"

namespace kvtier::daemon {

class Driver;
class Upkeep;

// Remembers the settings in force, and applies a new configuration to the running daemon.
//
// Thread-safe.
class Reloader {
 public:
  // `config` is the one that the daemon started with, and must outlive this object.
  Reloader(const Config& config, Driver& driver, Upkeep& upkeep)
      : first_(config),
        driver_(driver),
        upkeep_(upkeep),
        in_force_(config.given),
        quotas_(config.quotas),
        bindings_(config.bindings),
        drain_time_(config.drain_time) {}

  // Reads the configuration again, applies every changed Setting::kLive setting, or none on an
  // error, and logs the result. An unchanged setting is not applied again, so a limit set with
  // `kvtier limits` survives. It can wait for the disk.
  Reloaded Reload();

  // These do not wait for a reload that is under way.
  Reloaded latest() const;
  Duration drain_time() const { return drain_time_; }

 private:
  absl::StatusOr<Reloaded> Apply(const Config& next) ABSL_EXCLUSIVE_LOCKS_REQUIRED(reloading_);
  QuotaChanges ChangedQuotas(const Config& next) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(reloading_);
  bool Differs(const Setting& setting, const Config& next) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(reloading_);

  const Config& first_;
  Driver& driver_;
  Upkeep& upkeep_;
  Mutex reloading_;
  GivenByName in_force_ ABSL_GUARDED_BY(reloading_);
  Quotas quotas_ ABSL_GUARDED_BY(reloading_);  // As the file last gave them.
  Bindings bindings_ ABSL_GUARDED_BY(reloading_);
  mutable Mutex mutex_;
  Reloaded latest_ ABSL_GUARDED_BY(mutex_);
  std::atomic<Duration> drain_time_;
};

}  // namespace kvtier::daemon
