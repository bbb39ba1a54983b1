#pragma once

#include <array>
#include <deque>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "client/session.h"
#include "gpu/copy_engines.h"

namespace kvtier::client {

// The staging areas of one GPU, for regions that the daemon does not copy to itself. An area is
// device memory that is shared by file descriptor if the daemon can map that, and pinned host
// memory otherwise. There are few, so that they take little from the engine, and all transfers take
// turns with them. Loads have their own, since a publish may wait long for the SSD.
//
// Thread-safe. Whoever calls it must keep its session alive.
class DeviceStaging : public std::enable_shared_from_this<DeviceStaging> {
 public:
  enum class Use : uint8_t { kLoad, kPublish };
  // At any time the daemon copies one area, a second waits for the daemon, and this process copies
  // the third.
  static constexpr size_t kAreasPerUse = 3;

  struct Area {
    Region region;
    bool is_registered = false;
    std::optional<SharedMemory> host;
    gpu::Memory memory;  // As the GPU reaches it. Without an owner, it could not be pinned.
    gpu::Stream stream;
    std::vector<gpu::Owner> in_use;  // By the stream's latest copy.
  };

  // Registers the first area, which settles the path. `reason` is why `region` is staged.
  static absl::StatusOr<std::shared_ptr<DeviceStaging>> Create(const Session& session,
                                                               const RegionState& region,
                                                               std::string reason, Time deadline);

  // Lends an area of at least `size`. Destroying the last copy of the pointer waits for the area's
  // stream and gives the area back. Without `wait`, returns null if no area is free right now.
  absl::StatusOr<std::shared_ptr<Area>> Take(Use use, Bytes size, bool wait, Time deadline,
                                             const Canceller& canceller);
  // Queues copies between the area and this process's blocks, and gives an event after them.
  absl::StatusOr<gpu::Event> Copy(Area& area, std::span<const gpu::Piece> pieces);
  // Has the daemon let go of the idle areas now, for an engine that needs the memory. Otherwise an
  // area is unregistered in the background when it is destroyed.
  absl::Status Unregister(Time deadline);

  const gpu::Device& device() const { return device_; }

 private:
  struct Pool {
    std::deque<std::unique_ptr<Area>> idle;  // The most recently used first.
    std::deque<const void*> waiting;
  };

  DeviceStaging(const Session& session, const RegionState& region, std::string reason);
  absl::StatusOr<std::unique_ptr<Area>> AwaitTurn(Use use, bool wait, Time deadline,
                                                  const Canceller& canceller);
  absl::Status Prepare(Area& area, Bytes size, Time deadline);
  absl::Status Replace(Area& area, Bytes size, bool on_device);
  absl::Status Register(Area& area, Time deadline);
  absl::Status obstacle();

  const Session& session_;
  const std::weak_ptr<Connection> connection_;
  const gpu::Device& device_;
  const std::string reason_;
  std::unique_ptr<gpu::CopyKernel> kernel_;  // Null if the driver cannot load it.

  Mutex mutex_;
  Condition changed_;
  absl::Status obstacle_ ABSL_GUARDED_BY(mutex_);  // Why areas cannot be on the GPU.
  std::array<Pool, 2> pools_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace kvtier::client
