#include "daemon/cache/sweeper.h"

#include <algorithm>
#include <bit>

namespace kvtier::daemon {
namespace {

// One step of a sweep ends at whichever of these it reaches first.
constexpr size_t kVisitsInAStep = 256;
constexpr size_t kChangesInAStep = 16;
constexpr std::chrono::milliseconds kRetryTime{250};

bool IsIdle(const Segment* segment) {
  return segment == nullptr || (!segment->in_use() && !segment->pinned());
}

bool IsOn(const Segment* segment, std::optional<StoreId> store) {
  return segment != nullptr && segment->on_ssd() && (!store || segment->store() == store);
}

// The segments from a tip up to the first fork or copy on `store`, if they are all stored and idle,
// and an idle copy on `store` lies above them.
std::vector<Segment*> TipBelow(const Node& tip, std::optional<StoreId> store) {
  std::vector<Segment*> below;
  bool forked = false;
  for (const Node* node = &tip; node != nullptr; node = node->parent) {
    if (std::ranges::any_of(node->slots, [&](const Segment* one) { return IsOn(one, store); }))
      return std::ranges::all_of(node->slots, IsIdle) ? below : std::vector<Segment*>();
    forked = forked || node->dependants > (node == &tip ? 0 : 1);
    if (forked && below.empty()) break;
    for (Segment* segment : node->slots) {
      if (segment == nullptr || forked) continue;
      if (!IsIdle(segment) || !segment->stored()) return {};
      below.push_back(segment);
    }
  }
  return {};
}

Segment* VictimOf(const Victims& victims, const Tenant* tenant) {
  return tenant == nullptr ? victims.OfAnyone() : victims.Of(*tenant);
}

void Count(const Segment& segment, Sweep& sweep) {
  ++sweep.segments;
  sweep.bytes += Padded(segment.size());
}

void Spare(const Segment& segment, Sweep& sweep) { sweep.spared_bytes += Padded(segment.size()); }

}  // namespace

bool Sweeper::Continue(Sweep& sweep) {
  if (sweep.chore == Chore::kEvictDown) return EvictDown(sweep);
  if (!sweep.key.empty()) {
    VisitChains(sweep);
    return false;
  }
  const size_t end = std::min(sweep.next + kVisitsInAStep, inventory_.id_count());
  for (const uint64_t before = sweep.segments;
       sweep.next < end && sweep.segments < before + kChangesInAStep; ++sweep.next) {
    Segment* segment = inventory_.Find(sweep.next);
    if (segment != nullptr &&
        (sweep.chore == Chore::kRemoveOutdated || sweep.scope.Has(segment->node().space->record)))
      Visit(*segment, sweep);
  }
  if (sweep.next < inventory_.id_count()) return true;
  spaces_.Sweep();
  return false;
}

void Sweeper::VisitChains(Sweep& sweep) {
  for (const Namespace* space : spaces_.Within(sweep.scope)) {
    for (const Node* node = space->Find(sweep.key); node != nullptr; node = node->parent) {
      for (Segment* segment : node->slots) {
        if (segment != nullptr) Visit(*segment, sweep);
      }
    }
  }
}

void Sweeper::Visit(Segment& segment, Sweep& sweep) {
  if (!segment.stored()) return;
  const bool outdated = segment.node().space->outdated;
  if (sweep.chore == Chore::kRemoveOutdated) {
    if (outdated && segment.in_use()) spared_.push_back(segment.id());
    if (outdated) Remove(segment, sweep);
  } else if (sweep.chore == Chore::kRemoveIdle) {
    if (context_.unix_time() - segment.last_use() >= sweep.idle) Remove(segment, sweep);
  } else if (!outdated && segment.pinned() == (sweep.chore == Chore::kUnpin)) {
    if (sweep.chore != Chore::kCountUnpinned &&
        !ssd_.SetPinned(segment, sweep.chore == Chore::kPin))
      return Spare(segment, sweep);
    Count(segment, sweep);
  }
}

void Sweeper::Remove(Segment& segment, Sweep& sweep, Tally why) {
  if (segment.in_use() || (segment.pinned() && sweep.chore == Chore::kRemoveIdle))
    return Spare(segment, sweep);
  Count(segment, sweep);
  const Bytes size = Padded(segment.size());
  const bool in_ram = segment.in_ram();
  sweep.freed[Tier::kGpu] += size * std::popcount(segment.gpus());
  if (segment.is<Queued>()) ssd_.Dequeue(segment, Tally::kRefusedRemoved);
  if (segment.on_ssd()) {
    sweep.freed[Tier::kSsd] += TotalSize(segment.ssd().extents);
    ssd_.Drop(segment, why);
  }
  if (!in_ram) return;
  sweep.freed[Tier::kRam] += size;
  context_.counters.Count(Tier::kRam, why);
  ram_.Vacate(segment);
}

bool Sweeper::EvictDown(Sweep& sweep) {
  const Tier tier = ssd_.exists() ? Tier::kSsd : Tier::kRam;
  const Tenant* tenant = sweep.scope.tenant ? context_.tenants.Find(*sweep.scope.tenant) : nullptr;
  if (sweep.scope.tenant && tenant == nullptr) return false;
  const auto used = [&] {
    if (tenant != nullptr)
      return Bytes(tenant->used[tier == Tier::kSsd ? Resource::kSsd : Resource::kRam]);
    return tier == Tier::kSsd ? ssd_.used() : ram_.used();
  };
  for (size_t step = 0; step < kChangesInAStep; ++step) {
    const Bytes before = used();
    const Bytes ram_before = ram_.used();
    if (before <= sweep.down_to) return false;
    if (!(tier == Tier::kSsd
              ? ShrinkSsd(std::nullopt, tenant)
              : ram_.Evict(VictimOf(ram_.victims(), tenant), Tally::kEvictedByOperator))) {
      sweep.spared_bytes = before;
      return false;
    }
    ++sweep.segments;
    sweep.bytes += before - used();
    sweep.freed[Tier::kRam] += ram_before - ram_.used();
    sweep.freed[tier] = sweep.bytes;
  }
  return true;
}

bool Sweeper::ShrinkSsd(std::optional<StoreId> store, const Tenant* tenant) {
  while (!ssd_.Evict(VictimOf(ssd_.victims(store), tenant), Tally::kEvictedByOperator)) {
    if (size_t unseen = inventory_.id_count(); !RemoveTip(store, tenant, unseen)) return false;
  }
  return true;
}

bool Sweeper::RemoveTip(std::optional<StoreId> store, const Tenant* tenant, size_t& unseen) {
  std::vector<Segment*> tip;
  for (; tip.empty() && unseen > 0; --unseen) {
    const Segment* next = inventory_.Find(next_tip_++ % inventory_.id_count());
    if (next != nullptr && !IsOn(next, store) && (tenant == nullptr || &TenantOf(*next) == tenant))
      tip = TipBelow(next->node(), store);
  }
  Sweep uncounted;
  for (Segment* segment : tip) Remove(*segment, uncounted);
  return !tip.empty();
}

void Sweeper::TrimToLimits() {
  if (context_.now < next_trim_) return;
  if (unseen_for_limits_ == 0 && context_.now >= next_search_)
    unseen_for_limits_ = inventory_.id_count();
  Trim most = Trim::kStuck;
  size_t steps = 0;
  for (const Tenant* tenant : context_.tenants.configured()) {
    Trim last = Trim::kMore;
    while (steps < kChangesInAStep && (last = TrimOne(*tenant)) == Trim::kMore) ++steps;
    most = std::max(most, last);
  }
  trimming_ = most == Trim::kMore;
  if (most == Trim::kStuck) next_trim_ = context_.now + kRetryTime;
}

Sweeper::Trim Sweeper::TrimOne(const Tenant& tenant) {
  constexpr Tally kWhy = Tally::kEvictedTenantLimit;
  constexpr std::chrono::seconds kPauseBetweenSearches{10};
  if (tenant.WouldPassLimit(Resource::kSsd, 0)) {
    if (ssd_.Evict(ssd_.victims().Of(tenant), kWhy)) return Trim::kMore;
    if (size_t unseen = std::min(unseen_for_limits_, kVisitsInAStep / kChangesInAStep);
        unseen > 0) {
      unseen_for_limits_ -= unseen;
      if (RemoveTip(std::nullopt, &tenant, unseen)) unseen_for_limits_ = inventory_.id_count();
      next_search_ = context_.now + kPauseBetweenSearches;
      return Trim::kMore;
    }
  }
  Segment* victim = tenant.WouldPassLimit(Resource::kRam, 0) ? ram_.victims().Of(tenant) : nullptr;
  if (victim == nullptr) return Trim::kStuck;
  if (!victim->on_ssd() && ssd_.Demote(*victim)) return Trim::kAwaitsWrite;
  ram_.Evict(victim, victim->on_ssd() ? Tally::kDemotedCapacity : kWhy);
  return Trim::kMore;
}

void Sweeper::Evict(const Namespace& space) {
  const std::vector<Segment*> segments = space.Segments();
  if (std::ranges::any_of(
          segments, [](const Segment* segment) { return !IsIdle(segment) || !segment->stored(); }))
    return;
  Sweep sweep;
  for (Segment* segment : segments) Remove(*segment, sweep, Tally::kEvictedEntryLimit);
}

void Sweeper::Tick() {
  if (spared_.empty() || context_.now < next_retry_) return;
  next_retry_ = context_.now + kRetryTime;
  Sweep late{Chore::kRemoveOutdated};
  for (const SegmentId id : std::exchange(spared_, {})) {
    if (Segment* segment = inventory_.Find(Index(id))) Visit(*segment, late);
  }
  spaces_.Sweep();
}

}  // namespace kvtier::daemon
