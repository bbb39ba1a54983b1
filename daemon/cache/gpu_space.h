#pragma once

#include <deque>
#include <utility>

#include "absl/container/btree_set.h"
#include "absl/container/flat_hash_map.h"
#include "daemon/cache/inventory.h"
#include "daemon/cache/orders.h"
#include "storage/extent_allocator.h"

namespace kvtier::daemon {

// Accounts for the GPU tier: a pool of memory on each GPU, which only workers on that GPU load
// from. A pool only holds copies of what RAM or the SSD also has, so evicting a copy moves nothing,
// and a device error loses nothing. A pool's victim is the copy that its own GPU has used least
// recently, and the policy says whether a new copy is worth the victim's room.
class GpuSpace {
 public:
  GpuSpace(CoreContext& context, Inventory& inventory);

  // Uses are ordered by a counter. This takes its next `count` values, and returns the first.
  uint64_t NextUses(size_t count) { return std::exchange(uses_, uses_ + count); }
  // False if the pool has no copy, finished or not.
  bool Use(GpuPoolId pool, Segment& segment, uint64_t moment);
  // Gives the segment room, evicting for it, and locks the new copy until Filled.
  [[nodiscard]] bool Claim(GpuPoolId pool, Segment& segment, uint64_t moment);
  void Filled(GpuPoolId pool, Segment& segment, bool succeeded);
  void Lock(GpuPoolId pool, Segment& segment);
  void Unlock(GpuPoolId pool, Segment& segment);
  void DropAll(GpuPoolId pool);
  // Brings the pools in line with the segment. Inventory calls it after each change.
  void Reconcile(const Segment& segment);

  const ExtentList& ExtentsOf(GpuPoolId pool, const Segment& segment) const {
    return pools_[pool].copies.at(segment.id()).extents;
  }
  Bytes used() const;

 private:
  // A leaving copy is unusable, and is freed when its last lock goes.
  enum class State : uint8_t { kFilling, kUsable, kLeaving };

  struct Copy {
    ExtentList extents;
    uint64_t last_use = 0;
    uint32_t locks = 0;
    State state = State::kFilling;
  };

  struct DevicePool {
    ExtentAllocator allocator;
    absl::flat_hash_map<SegmentId, Copy> copies;
    // The copies that have no lock and no lease, least recently used first.
    absl::btree_set<std::pair<uint64_t, SegmentId>> evictable;
  };

  void Drop(GpuPoolId pool, Segment& segment, Tally why);
  void Reconcile(GpuPoolId pool, const Segment& segment);

  CoreContext& context_;
  Inventory& inventory_;
  std::deque<DevicePool> pools_;
  uint64_t uses_ = 0;
};

}  // namespace kvtier::daemon
