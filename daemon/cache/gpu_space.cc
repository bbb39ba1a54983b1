#include "daemon/cache/gpu_space.h"

#include <vector>

namespace kvtier::daemon {

bool GpuSpace::Claim(Segment& segment) {
  if (Padded(segment.size()) > allocator_.capacity()) return false;
  TierCounters& counters = context_.counters.tiers[Tier::kGpu];
  while (allocator_.free() < Padded(segment.size())) {
    Segment* victim = inventory_.Victim(Pool::kGpu);
    if (victim == nullptr) return false;
    ++counters.evictions;
    Drop(*victim);
  }
  extents_[segment.id] = *allocator_.Allocate(segment.size());
  segment.gpu = GpuState::kFilling;
  ++counters.segments;
  return true;
}

void GpuSpace::Free(Segment& segment) {
  allocator_.Free(extents_.extract(segment.id).mapped());
  --context_.counters.tiers[Tier::kGpu].segments;
}

void GpuSpace::Drop(Segment& segment) {
  segment.gpu = GpuState::kLeaving;
  inventory_.Settle(segment);
}

void GpuSpace::DropAll() {
  std::vector<SegmentId> held;
  for (const auto& [id, extents] : extents_) held.push_back(id);
  for (const SegmentId id : held) Drop(inventory_[id]);
}

}  // namespace kvtier::daemon
