#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/posix.h"
#include "gpu/handles.h"
#include "storage/copy/geometry.h"
#include "storage/numa.h"

namespace kvtier::daemon {

struct GpuPort;

// A worker's memory, mapped into the daemon: host buffers, or buffers on one GPU.
struct Region {
  // How KV reaches a GPU by way of this region; see GpuPath in admin.proto.
  struct Path {
    std::string device;
    std::string name;
    std::string reason;

    auto operator<=>(const Path&) const = default;  // NOLINT(modernize-use-nullptr): a misfire.
  };

  // From Regions::Announce. It is released after the members below, and so once they are unmapped.
  std::shared_ptr<void> claim;
  std::vector<Mapping> host_buffers;
  GpuPort* port = nullptr;
  std::vector<gpu::Memory> device_buffers;
  Mapping flags;  // Empty if the worker gave none.
  Geometry geometry;
  std::optional<NumaIndex> numa_node;  // That has its pages, or is nearest to its GPU.
  std::optional<Path> path;
};

// Where one of a transfer's segments lies in the worker's memory.
struct Placement {
  std::shared_ptr<const Region> region;
  Footprint footprint;
};

}  // namespace kvtier::daemon
