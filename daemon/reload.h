#pragma once

#include <atomic>
#include <string>
#include <vector>

#include "daemon/config.h"

namespace kvtier::daemon {

class Driver;
class Upkeep;

// The keys of the settings that differ from those in force.
struct Reloaded {
  std::vector<std::string> applied;
  std::vector<std::string> need_restart;
};

// The settings that are in force, and the way to change the live ones.
class Reloader {
 public:
  Reloader(const Config& config, Driver& driver, Upkeep& upkeep)
      : driver_(driver), upkeep_(upkeep), in_force_(config.given), drain_time_(config.drain_time) {}

  // Applies every live setting that has changed or, on an error, none. One that has not changed is
  // left alone, so what `kvtier limits` has set stays. One call at a time.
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
