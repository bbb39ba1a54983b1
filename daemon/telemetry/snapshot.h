#pragma once

#include <string>
#include <vector>

#include "daemon/cache/cache.h"
#include "daemon/telemetry/meter.h"

namespace kvtier::daemon {

struct GpuSnapshot {
  struct Device {
    std::string uuid;
    std::string name;
    bool holds_pool = false;
    Bytes largest_piece_for_kernel;
    absl::Status latest_copy;
  };

  std::vector<Device> devices;
  Bytes pinned;
};

// The daemon's state at one moment. Status and the metrics both show this, so they agree.
struct Snapshot {
  std::vector<Tier> tiers;  // Those that are configured.
  CacheStatus cache;
  Meter::Totals totals;
  GpuSnapshot gpus;
  size_t workers = 0;
  size_t regions = 0;
};

}  // namespace kvtier::daemon
