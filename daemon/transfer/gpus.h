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

// The daemon's streams on one GPU, and that GPU's pool. Loads, publishes and promotions never wait
// for each other, nor for another GPU's.
struct GpuPort {
  Site site() const { return {true, pool_id, numa_node}; }

  const gpu::Device& device;
  const std::optional<NumaIndex> numa_node;
  gpu::Stream idle;  // Gets no work, so asking after it shows only whether the context is sound.
  std::optional<GpuPoolId> pool_id;
  gpu::Memory pool;
  UniqueFd shared_pool;  // With --share-gpu-pool only.
  std::unique_ptr<gpu::CopyKernel> kernel;
  std::optional<gpu::CopyLane> loads;
  std::optional<gpu::CopyLane> publishes;
  std::optional<gpu::CopyLane> promotions;
};

inline Site SiteOf(const GpuPort* port) { return port == nullptr ? Site() : port->site(); }
// The first placement stands for all.
inline Site SiteOf(const std::vector<Placement>& placements) {
  if (placements.empty()) return {};
  const Region& region = *placements.front().region;
  return region.port == nullptr ? Site{.numa_node = region.numa_node} : region.port->site();
}

// How a copy goes layer by layer, and what it tells of that.
struct Layers {
  uint32_t count = 1;
  std::function<void(uint32_t count)> queued;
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

  // What OpenPools would refuse, as far as that shows without creating a context.
  static absl::Status Check(const GpuConfig& config);
  // Allocates the GPU tier, if there is to be one. Call once, first.
  absl::Status OpenPools();
  absl::StatusOr<GpuPort*> PortOf(std::string_view uuid);
  // Null unless that GPU has a pool or has had a region.
  const GpuPort* FindPort(std::string_view uuid) const;
  // Workers stage regions whose pieces are smaller.
  Bytes smallest_direct_piece() const;

  // `placements`, all on one GPU, must stay as they are until `done` runs. A copy that is
  // `abandoned` before it starts ends as cancelled.
  void Copy(const std::vector<Placement>& placements, CopySegments order, Layers layers,
            const std::atomic<bool>& abandoned, Done done);
  void Promote(PromoteSegment order, Done done);

  // By GpuPoolId. They do not change after OpenPools.
  const std::vector<GpuPort*>& pools() const { return pools_; }
  Bytes pool_size() const { return RoundDown(config_.pool, kPageSize); }
  bool shares_pools() const { return config_.share_pool; }

  // Call it after a CUDA call has failed. Some errors are sticky: they fail every later call, and
  // only a new process can use the GPU again. From then on Health fails.
  void CheckContext(const GpuPort& port);
  absl::Status Health() const;
  GpuSnapshot TakeSnapshot() const;

 private:
  absl::StatusOr<GpuPort*> PortOf(const gpu::Device& device);
  absl::Status OpenPool(const gpu::Device& device);
  void Submit(GpuPort& port, gpu::CopyLane& lane, gpu::CopyJob job, Phase phase, Done done);

  const GpuConfig config_;
  const Arena& arena_;
  std::vector<GpuPort*> pools_;

  Mutex opening_;  // Held while a port opens, which takes a moment.
  mutable Mutex mutex_;
  std::unique_ptr<gpu::PinnedArena> pinned_;  // Set under both locks, as is `ports_`.
  absl::Status sticky_error_ ABSL_GUARDED_BY(mutex_);
  std::map<const GpuPort*, absl::Status> latest_status_ ABSL_GUARDED_BY(mutex_);
  std::map<const gpu::Device*, std::unique_ptr<GpuPort>> ports_;
};

}  // namespace kvtier::daemon
