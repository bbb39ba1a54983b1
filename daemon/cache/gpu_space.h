#pragma once

#include "absl/container/flat_hash_map.h"
#include "daemon/cache/inventory.h"
#include "daemon/cache/orders.h"
#include "storage/extent_allocator.h"

namespace kvtier::daemon {

// Accounts for the GPU pool. It only holds copies of what RAM or the SSD also has, so demoting a
// segment moves nothing, and a device error loses nothing.
class GpuSpace {
 public:
  GpuSpace(CoreContext& context, Inventory& inventory)
      : context_(context), inventory_(inventory), allocator_(context.config.gpu) {}

  // Gives the segment room, evicting for it, and marks it as filling.
  [[nodiscard]] bool Claim(Segment& segment);
  // For Inventory alone.
  void Free(Segment& segment);
  void DropAll();

  const ExtentList& ExtentsOf(const Segment& segment) const { return extents_.at(segment.id); }
  Bytes used() const { return allocator_.used(); }

 private:
  void Drop(Segment& segment, Tally why);

  CoreContext& context_;
  Inventory& inventory_;
  ExtentAllocator allocator_;
  absl::flat_hash_map<SegmentId, ExtentList> extents_;
};

}  // namespace kvtier::daemon
