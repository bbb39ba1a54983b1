#include "daemon/cache/gpu_space.h"

#include <vector>

namespace kvtier::daemon {

GpuSpace::GpuSpace(CoreContext& context, Inventory& inventory)
    : context_(context), inventory_(inventory) {
  while (pools_.size() < context.config.gpu_pools)
    pools_.push_back({ExtentAllocator(context.config.gpu)});
}

bool GpuSpace::Use(GpuPoolId pool, Segment& segment, uint64_t moment) {
  const auto found = pools_[pool].copies.find(segment.id());
  if (found == pools_[pool].copies.end()) return false;
  pools_[pool].evictable.erase({std::exchange(found->second.last_use, moment), segment.id()});
  Reconcile(pool, segment);
  return true;
}

bool GpuSpace::Claim(GpuPoolId pool, Segment& segment, uint64_t moment) {
  TierCounters& counters = context_.counters.tiers[Tier::kGpu];
  auto& [allocator, copies, evictable] = pools_[pool];
  const Bytes size = Padded(segment.size());
  while (allocator.free() < size) {
    if (size > allocator.capacity() || evictable.empty()) {
      ++counters.tallies[Tally::kRefusedNoRoom];
      return false;
    }
    Segment& victim = inventory_[evictable.begin()->second];
    const Judgement judgement = inventory_.policy().PromoteToGpu(segment.id(), victim.id());
    context_.Log(judgement.yes ? Action::kPromote : Action::kRefuse, Tier::kGpu, FactsOf(segment),
                 judgement);
    if (!judgement.yes) {
      ++counters.tallies[Tally::kRefusedByPolicy];
      return false;
    }
    context_.Log(Action::kDemote, Tier::kGpu, FactsOf(victim), {true, Reason::kLeastRecentlyUsed});
    Drop(pool, victim, Tally::kDemotedCapacity);
  }
  counters.allocated += size;
  ++counters.segments;
  copies[segment.id()] = {*allocator.Allocate(size), moment};
  Lock(pool, segment);
  return true;
}

void GpuSpace::Filled(GpuPoolId pool, Segment& segment, bool succeeded) {
  State& state = pools_[pool].copies.at(segment.id()).state;
  state = succeeded && state == State::kFilling ? State::kUsable : State::kLeaving;
  if (state == State::kUsable) {
    context_.counters.Count(Tier::kGpu, Tally::kPromotedRequest);
    inventory_.SetGpuCopy(segment, pool, true);
  }
  Unlock(pool, segment);
}

void GpuSpace::Lock(GpuPoolId pool, Segment& segment) {
  ++pools_[pool].copies.at(segment.id()).locks;
  inventory_.Lock(segment, Tier::kGpu);
}

void GpuSpace::Unlock(GpuPoolId pool, Segment& segment) {
  --pools_[pool].copies.at(segment.id()).locks;
  Reconcile(pool, segment);
  inventory_.Unlock(segment, Tier::kGpu);
}

void GpuSpace::Drop(GpuPoolId pool, Segment& segment, Tally why) {
  if (segment.on_gpu(pool)) context_.counters.Count(Tier::kGpu, why);
  pools_[pool].copies.at(segment.id()).state = State::kLeaving;
  inventory_.SetGpuCopy(segment, pool, false);
}

void GpuSpace::DropAll(GpuPoolId pool) {
  std::vector<SegmentId> held;
  for (const auto& [id, copy] : pools_[pool].copies) held.push_back(id);
  for (const SegmentId id : held) Drop(pool, inventory_[id], Tally::kEvictedDeviceError);
}

void GpuSpace::Reconcile(const Segment& segment) {
  for (size_t pool = 0; pool < pools_.size(); ++pool) Reconcile(pool, segment);
}

void GpuSpace::Reconcile(GpuPoolId pool, const Segment& segment) {
  auto& [allocator, copies, evictable] = pools_[pool];
  const auto found = copies.find(segment.id());
  if (found == copies.end()) return;
  Copy& copy = found->second;
  if (!segment.stored() && std::exchange(copy.state, State::kLeaving) == State::kUsable)
    context_.counters.Count(Tier::kGpu, Tally::kEvictedLastCopyGone);
  if (copy.state == State::kUsable && copy.locks == 0 && segment.leases() == 0) {
    evictable.emplace(copy.last_use, segment.id());
    return;
  }
  evictable.erase({copy.last_use, segment.id()});
  if (copy.state != State::kLeaving || copy.locks > 0) return;
  allocator.Free(copy.extents);
  copies.erase(found);
  --context_.counters.tiers[Tier::kGpu].segments;
}

Bytes GpuSpace::used() const {
  Bytes total;
  for (const DevicePool& pool : pools_) total += pool.allocator.used();
  return total;
}

}  // namespace kvtier::daemon
