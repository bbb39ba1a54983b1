#pragma once

#include <string>
#include <vector>

#include "daemon/cache/cache.h"
#include "daemon/remote/status.h"
#include "daemon/telemetry/check.h"
#include "daemon/telemetry/reloaded.h"
#include "daemon/telemetry/timed_mutex.h"
#include "storage/ssd/ssd_activity.h"

namespace kvtier::daemon {

struct GpuSnapshot {
  struct Device {
    std::string uuid;
    std::string name;
    bool holds_pool = false;
    Bytes largest_piece_for_kernel;
    absl::Status latest_copy;
    std::optional<double> utilization;
  };

  // Which copy path, such as "staged", a worker uses on one GPU, and why.
  struct Path {
    std::string worker;
    std::string device;
    std::string name;
    std::string reason;
  };

  std::vector<Device> devices;
  std::vector<Path> paths;
  Bytes pinned;
};

// The daemon's state at one moment. Status and the metrics both show this, so they agree.
struct Snapshot {
  std::vector<Tier> tiers;  // Those that are configured.
  CacheStatus cache;
  std::map<SeriesTable::Labels, Series> series;
  Quotas quotas;
  Sizing sizing;
  Meter::Totals totals;
  TimedMutex::Times lock;
  GpuSnapshot gpus;
  Duration cpu{};
  Criteria criteria;
  std::optional<SsdActivity> ssd;
  std::vector<std::string> directories;  // By store.
  std::vector<Finding> findings;
  Reloaded reload;                     // The latest. Driver leaves it empty.
  std::optional<RemoteStatus> remote;  // Driver leaves it empty, too.
  size_t workers = 0;
  size_t regions = 0;
};

}  // namespace kvtier::daemon
