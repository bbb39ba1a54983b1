#pragma once

#include <atomic>
#include <memory>
#include <vector>

#include "gpu/export.h"
#include "kvtier/client.h"
#include "storage/copy/geometry.h"

namespace kvtier::client {

class Connection;

// Enough to register the memory with any run of the daemon, or to copy to it without the daemon.
struct RegionState {
  ~RegionState();

  // Null for host memory.
  const gpu::Device* device() const {
    return device_buffers.empty() ? nullptr : device_buffers.front().device;
  }

  const std::weak_ptr<Connection> connection;
  const uint64_t id;
  const std::vector<UniqueFd> memfds;
  const std::vector<gpu::Export> device_buffers;
  const Layout layout;
  const Geometry geometry;
  const int flags_memfd;  // Negative for host memory, and if the flags could not be pinned.
  std::atomic<bool> unregistered = false;  // Client::Unregister has been called.
  std::atomic<bool> unmapped = false;      // It has also succeeded, so the destructor need not try.
  // How many placements this process may be copying to or from. A transfer counts them before it
  // looks at `unregistered`, and Unregister sets that before it waits for them.
  std::atomic<size_t> staged_placements = 0;
};

// Checks and describes a region, without telling the daemon.
absl::StatusOr<Region> NewRegion(const std::shared_ptr<Connection>& connection,
                                 const std::vector<Buffer>& buffers, const Layout& layout);

}  // namespace kvtier::client
