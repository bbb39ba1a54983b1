#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "daemon/cache/orders.h"
#include "daemon/config.h"
#include "daemon/telemetry/snapshot.h"
#include "daemon/transfer/region.h"
#include "gpu/copy_lane.h"
#include "storage/arena.h"

namespace kvtier::daemon {

// The daemon's streams on one GPU. Loads, publishes and promotions never wait for each other.
struct GpuPort {
  const gpu::Device& device;
  std::unique_ptr<gpu::CopyKernel> kernel;
  Bytes largest_piece_for_kernel;
  std::optional<gpu::CopyLane> loads;
  std::optional<gpu::CopyLane> publishes;
  std::optional<gpu::CopyLane> promotions;
};

// A load that goes layer by layer.
struct LayerSignals {
  std::vector<gpu::Event> events;
  std::function<void(uint32_t count)> recorded;
  std::function<void(uint32_t count)> completed;
};

// Carries out the copies that involve device memory. Nothing of CUDA is loaded until the GPU tier
// or a device region needs it.
//
// Thread-safe. No copy may be running when it is destroyed.
class Gpus {
 public:
  using Done = absl::AnyInvocable<void(const absl::Status&, const Timings&)>;

  Gpus(GpuConfig config, const Arena& arena) : config_(std::move(config)), arena_(arena) {}

  // Allocates the GPU tier, if there is to be one. Call once, first.
  absl::Status OpenPool();
  absl::StatusOr<GpuPort*> PortOf(std::string_view uuid);
  Site SiteOf(const GpuPort* port) const;

  // `placements`, all on one GPU, must stay as they are until `done` runs. A copy that is
  // `abandoned` before it starts ends as cancelled.
  void Copy(const std::vector<Placement>& placements, CopySegments order, LayerSignals layers,
            const std::atomic<bool>& abandoned, Done done);
  void Promote(PromoteSegment order, Done done);

  struct SharedPool {
    std::string device;
    std::string ipc_handle;
    Bytes size;
  };
  // Only with --share-gpu-pool.
  const std::optional<SharedPool>& shared_pool() const { return shared_pool_; }
  Bytes pool_size() const { return pool_.size; }
  GpuSnapshot TakeSnapshot() const;

 private:
  absl::StatusOr<GpuPort*> PortOf(const gpu::Device& device);
  absl::Status ChooseEngines(GpuPort& port) const;
  void Submit(GpuPort& port, gpu::CopyLane& lane, gpu::CopyJob job, Phase phase, Done done);

  const GpuConfig config_;
  const Arena& arena_;
  GpuPort* pool_port_ = nullptr;
  gpu::Memory pool_;
  std::optional<SharedPool> shared_pool_;

  Mutex opening_;  // Held while a port opens, which takes a moment.
  mutable Mutex mutex_;
  std::unique_ptr<gpu::PinnedArena> pinned_;  // Set under both locks, as is `ports_`.
  std::map<const GpuPort*, absl::Status> latest_status_ ABSL_GUARDED_BY(mutex_);
  std::map<const gpu::Device*, std::unique_ptr<GpuPort>> ports_;
};

}  // namespace kvtier::daemon
