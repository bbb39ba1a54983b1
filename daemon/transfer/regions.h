#pragma once

#include <deque>
#include <memory>
#include <set>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "base/mutex.h"
#include "daemon/transfer/region.h"

namespace kvtier::daemon {

// Both are random, so that an id from before a restart names nothing.
enum class RegionId : uint64_t {};
enum class DescriptorId : uint64_t {};

// One worker's regions, and the descriptors that it has passed but not yet registered.
//
// Thread-safe.
class Regions {
 public:
  absl::StatusOr<DescriptorId> AddDescriptor(UniqueFd fd);
  absl::StatusOr<std::shared_ptr<const UniqueFd>> FindDescriptor(DescriptorId id) const;
  void CloseDescriptors(const std::vector<DescriptorId>& ids);

  // Comes before any mapping for that id, so that an Unregister can wait for it. Both this and Add
  // refuse an id that has been removed, because an Unregister can overtake its Register.
  absl::StatusOr<std::shared_ptr<void>> Announce(RegionId id);
  // Keeps the region that already has this id, if any.
  absl::Status Add(RegionId id, const std::shared_ptr<const Region>& region);
  // Gives the region's claim. Until that has expired, the call can be repeated.
  absl::StatusOr<std::weak_ptr<void>> Remove(RegionId id);
  // For a worker that has gone. Its running transfers keep what they use.
  void Clear();
  absl::StatusOr<std::shared_ptr<const Region>> Find(RegionId id) const;
  size_t size() const;
  // The GPU that has all of the device regions; null if there is no such one.
  const GpuPort* OnlyPort() const;
  // The NUMA node that all regions are on, if they agree.
  std::optional<NumaIndex> OnlyNumaNode() const;
  std::set<Region::Path> Paths() const;

 private:
  mutable Mutex mutex_;
  absl::flat_hash_map<DescriptorId, std::shared_ptr<const UniqueFd>> descriptors_
      ABSL_GUARDED_BY(mutex_);
  std::deque<DescriptorId> latest_descriptors_ ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_map<RegionId, std::shared_ptr<const Region>> regions_ ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_map<RegionId, std::weak_ptr<void>> claims_ ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_set<RegionId> removed_ ABSL_GUARDED_BY(mutex_);
  std::deque<RegionId> latest_removed_ ABSL_GUARDED_BY(mutex_);
  bool cleared_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace kvtier::daemon
