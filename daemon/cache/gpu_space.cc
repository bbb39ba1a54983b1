#include "daemon/cache/gpu_space.h"

#include <vector>

namespace kvtier::daemon {

bool GpuSpace::Claim(Segment& segment) {
  TierCounters& counters = context_.counters.tiers[Tier::kGpu];
  while (allocator_.free() < Padded(segment.size())) {
    Segment* victim =
        Padded(segment.size()) > allocator_.capacity() ? nullptr : inventory_.Victim(Pool::kGpu);
    if (victim == nullptr) {
      ++counters.tallies[Tally::kRefusedNoRoom];
      return false;
    }
    const Judgement judgement = inventory_.policy().PromoteToGpu(segment.id, victim->id);
    context_.Log(judgement.yes ? Action::kPromote : Action::kRefuse, Tier::kGpu, FactsOf(segment),
                 judgement);
    if (!judgement.yes) {
      ++counters.tallies[Tally::kRefusedByPolicy];
      return false;
    }
    context_.Log(Action::kDemote, Tier::kGpu, FactsOf(*victim),
                 inventory_.policy().WhyVictim(Pool::kGpu, victim->id));
    Drop(*victim, Tally::kDemotedCapacity);
  }
  counters.allocated += Padded(segment.size());
  extents_[segment.id] = *allocator_.Allocate(segment.size());
  segment.gpu = GpuState::kFilling;
  ++counters.segments;
  return true;
}

void GpuSpace::Free(Segment& segment) {
  allocator_.Free(extents_.extract(segment.id).mapped());
  --context_.counters.tiers[Tier::kGpu].segments;
  if (!segment.stored()) context_.counters.Count(Tier::kGpu, Tally::kEvictedLastCopyGone);
}

void GpuSpace::Drop(Segment& segment, Tally why) {
  if (segment.gpu == GpuState::kPresent) context_.counters.Count(Tier::kGpu, why);
  segment.gpu = GpuState::kLeaving;
  inventory_.Settle(segment);
}

void GpuSpace::DropAll() {
  std::vector<SegmentId> held;
  for (const auto& [id, extents] : extents_) held.push_back(id);
  for (const SegmentId id : held) Drop(inventory_[id], Tally::kEvictedDeviceError);
}

}  // namespace kvtier::daemon
