#pragma once

#include <memory>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "base/mutex.h"
#include "base/posix.h"
#include "storage/copy/geometry.h"

namespace kvtier::daemon {

// Both are random, so that an id from before a restart names nothing.
enum class RegionId : uint64_t {};
enum class DescriptorId : uint64_t {};

// A worker's memory, mapped into the daemon.
struct Region {
  std::vector<Mapping> buffers;
  Geometry geometry;
};

// One worker's regions, and the descriptors that it has passed but not yet registered.
//
// Thread-safe.
class Regions {
 public:
  absl::StatusOr<DescriptorId> AddDescriptor(UniqueFd fd);
  absl::StatusOr<RegionId> Register(RegionId wanted, const std::vector<DescriptorId>& memfds,
                                    Layout layout);
  absl::Status Unregister(RegionId id);
  absl::StatusOr<std::shared_ptr<const Region>> Find(RegionId id) const;
  size_t size() const;

 private:
  struct Descriptor {
    DescriptorId id;
    std::shared_ptr<const UniqueFd> fd;
  };

  absl::StatusOr<std::shared_ptr<const UniqueFd>> FindDescriptor(DescriptorId id) const;

  mutable Mutex mutex_;
  std::vector<Descriptor> descriptors_ ABSL_GUARDED_BY(mutex_);  // Oldest first.
  absl::flat_hash_map<RegionId, std::shared_ptr<const Region>> regions_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace kvtier::daemon
