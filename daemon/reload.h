#pragma once

#include <atomic>
#include <string>
#include <vector>

#include "daemon/config.h"

namespace kvtier::daemon {

class Driver;
class Upkeep;

// The TOML keys of the settings that a reload found changed.
struct Reloaded {
  std::vector<std::string> applied;
  std::vector<std::string> need_restart;
};

// Remembers the settings in force, and applies a new configuration to the running daemon.
class Reloader {
 public:
  Reloader(const Config& config, Driver& driver, Upkeep& upkeep)
      : driver_(driver), upkeep_(upkeep), in_force_(config.given), drain_time_(config.drain_time) {}

  // Applies every changed Setting::kLive setting, or none on an error. An unchanged setting is not
  // applied again, so a limit set with `kvtier limits` survives. Calls must not overlap.
  absl::StatusOr<Reloaded> Apply(const Config& next);

  // Thread-safe.
  Duration drain_time() const { return drain_time_; }

 private:
  bool Differs(const Setting& setting, const Config& next) const;

  Driver& driver_;
  Upkeep& upkeep_;
  GivenByName in_force_;
  std::atomic<Duration> drain_time_;
};

}  // namespace kvtier::daemon
