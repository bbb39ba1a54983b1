#pragma once

#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "base/mutex.h"
#include "base/posix.h"
#include "gpu/handles.h"
#include "storage/copy/geometry.h"

namespace kvtier::daemon {

struct GpuPort;

// A worker's memory, mapped into the daemon: host buffers, or buffers on one GPU.
class Region {
 public:
  // The worker's interprocess event. Opening one is slow, so they stay open with the region.
  absl::StatusOr<gpu::Event> EventOf(const std::string& handle) const;

  // Expires after the members below, and so once the memory is unmapped.
  const std::shared_ptr<void> mapped = std::make_shared<char>();
  std::vector<Mapping> host_buffers;
  GpuPort* port = nullptr;
  std::vector<gpu::Memory> device_buffers;
  Geometry geometry;

 private:
  mutable Mutex mutex_;
  mutable absl::flat_hash_map<std::string, gpu::Event> events_ ABSL_GUARDED_BY(mutex_);
};

// Where one of a transfer's segments lies in the worker's memory.
struct Placement {
  std::shared_ptr<const Region> region;
  Footprint footprint;
};

}  // namespace kvtier::daemon
