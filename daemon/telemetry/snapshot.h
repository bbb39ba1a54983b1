#pragma once

#include <string>
#include <vector>

#include "daemon/cache/cache.h"
#include "daemon/telemetry/meter.h"

namespace kvtier::daemon {

// The daemon's state at one moment. Status and the metrics both show this, so they agree.
struct Snapshot {
  std::vector<Tier> tiers;  // Those that are configured.
  CacheStatus cache;
  Meter::Totals totals;
  size_t workers = 0;
  size_t regions = 0;
};

}  // namespace kvtier::daemon
