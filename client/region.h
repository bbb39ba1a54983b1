#pragma once

#include <atomic>
#include <memory>
#include <vector>

#include "gpu/export.h"
#include "kvtier/client.h"

namespace kvtier::client {

class Connection;

// Enough to register the memory with any run of the daemon.
struct RegionState {
  ~RegionState();

  const std::weak_ptr<Connection> connection;
  const uint64_t id;
  const std::vector<UniqueFd> memfds;
  const std::vector<gpu::Export> device_buffers;
  const Layout layout;
  std::atomic<bool> unregistered = false;
};

// Checks and describes a region, without telling the daemon.
absl::StatusOr<Region> NewRegion(const std::shared_ptr<Connection>& connection,
                                 const std::vector<Buffer>& buffers, const Layout& layout);

// The interprocess events of one transfer. Empty for host regions.
struct TransferEvents {
  // Records `after` on the caller's stream, so it must run on the caller's thread.
  static absl::StatusOr<TransferEvents> Prepare(const std::vector<Placement>& placements,
                                                void* stream, uint32_t layers);

  std::string after_handle() const { return after ? after->ipc_handle() : ""; }

  std::shared_ptr<const gpu::Event> after;
  std::vector<std::shared_ptr<const gpu::Event>> layers;
};

}  // namespace kvtier::client
