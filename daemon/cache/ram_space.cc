#include "daemon/cache/ram_space.h"

#include <utility>

#include "daemon/cache/idle_claims.h"

namespace kvtier::daemon {

bool RamSpace::Admits(const SegmentFacts& offered, std::optional<NumaIndex> numa_node) {
  const bool evicts_early =
      numa_node && !ssd_.exists() && allocator_.free_on(*numa_node) < offered.size;
  if (allocator_.free() >= offered.size + (evicts_early ? Slack() : Bytes(0))) return true;
  const Segment* victim = inventory_.Victim(Pool::kRam);
  if (victim == nullptr || !victim->is<RamOnly>()) return true;
  const Judgement judgement =
      inventory_.policy().AdmitToRam(offered, victim->id(), ssd_.IsFree(offered.size));
  if (judgement.yes || !offered.stands_for_prefix)  // Holds does not refuse the others.
    context_.Log(judgement.yes ? Action::kAdmit : Action::kRefuse, Tier::kRam, offered, judgement);
  return judgement.yes;
}

std::variant<ExtentList, RamSpace::Lack> RamSpace::Claim(Bytes size, Purpose purpose,
                                                         Attempts& attempts) {
  if (!attempts.lacking_since) attempts.lacking_since = context_.now;
  if (attempts.numa_node) MakeRoomOn(*attempts.numa_node, Padded(size), purpose);
  while (true) {
    if (std::optional<ExtentList> extents = allocator_.Allocate(size, attempts.numa_node)) {
      CacheCounters& counters = context_.counters;
      counters.tiers[Tier::kRam].allocated += Padded(size);
      counters.transient += Padded(size);
      counters.transient_peak = std::max(counters.transient_peak, counters.transient);
      return *std::move(extents);
    }
    Segment* victim = VictimFor(purpose, attempts);
    if (victim == nullptr) return LackFor(purpose, attempts);

    if (const auto spare = victim->on_ssd() ? std::nullopt : inventory_.policy().SpareVictim();
        spare && ssd_.Demote(*victim)) {
      victim = &inventory_[*spare];
    }
    if (!victim->on_ssd()) {
      if (purpose == Purpose::kReadAhead) return Lack::kForNow;
      const Time since = attempts.waiting_for_write_since.value_or(context_.now);
      // A policy may have learnt, since it asked for the write, that the SSD is not worth a wait.
      const bool waits =
          context_.now - since < context_.config.longest_wait_for_write ||
          (purpose == Purpose::kPublish &&
           inventory_.policy()
               .AdmitToSsd(victim->id(), Occasion::kLeaving, ssd_.IsFree({}).value_or(false))
               .yes);
      if (waits && ssd_.Demote(*victim)) {
        attempts.waiting_for_write_since = since;
        return Lack::kForNow;
      }
    }
    Evict(*victim, victim->on_ssd() ? Tally::kDemotedCapacity : Tally::kEvictedCapacity);
  }
}

// The policy chooses its victims regardless of their NUMA node. So a full cache can give a worker
// room on its own node only if it evicts a little early, and leaves this much free on the others.
Bytes RamSpace::Slack() const { return allocator_.nodes() > 1 ? capacity() / 32 : Bytes(0); }

// Never worth a wait, nor the loss of a segment that the SSD might still take.
void RamSpace::MakeRoomOn(NumaIndex node, Bytes size, Purpose purpose) {
  constexpr int kMostEvictions = 64;
  const bool may_lose = !ssd_.exists() && purpose == Purpose::kPublish;
  for (int evicted = 0; evicted < kMostEvictions && allocator_.free_on(node) < size &&
                        allocator_.free() < size + Slack();
       ++evicted) {
    Segment* victim = inventory_.Victim(Pool::kRam);
    if (victim == nullptr || !(victim->on_ssd() || may_lose)) return;
    Evict(*victim, victim->on_ssd() ? Tally::kDemotedCapacity : Tally::kEvictedCapacity);
  }
}

Segment* RamSpace::VictimFor(Purpose purpose, Attempts& attempts) {
  if (Segment* victim = inventory_.Victim(Pool::kRam)) return victim;
  if (!std::exchange(attempts.queued_unwritten_ancestors, true)) {
    ssd_.QueueUnwrittenAncestors();
  } else if (Segment* refused = inventory_.Victim(Pool::kUnwrittenAncestors);
             refused != nullptr && !refused->in_use() && !refused->pinned() && !ssd_.working() &&
             refused->as<RamOnly>().verdict == WriteVerdict::kDeclined) {
    return refused;  // No store can take it. A gap in one prompt is better than RAM lost for good.
  }
  if (purpose != Purpose::kLoad && (purpose != Purpose::kPublish || ssd_.working())) return nullptr;
  Segment* leased = inventory_.Victim(Pool::kLeasedRam);
  return leased != nullptr && ssd_.Serves(*leased) ? leased : nullptr;
}

RamSpace::Lack RamSpace::LackFor(Purpose purpose, Attempts& attempts) {
  if (purpose == Purpose::kReadAhead || purpose == Purpose::kSample) return Lack::kForNow;
  const bool is_news = !std::exchange(attempts.asked_for_idle_claims, true);
  starved_.insert(attempts.worker);
  has_news_ = has_news_ || is_news;
  const bool views_will_close = purpose == Purpose::kLoad && open_views_ > 0 &&
                                context_.now - last_view_opened_ <= kIdleClaimTime;
  return is_news || views_will_close || expects_completion() ? Lack::kForNow : Lack::kForGood;
}

void RamSpace::Unclaim(const ExtentList& extents) {
  context_.counters.transient -= TotalSize(extents);
  allocator_.Free(extents);
}

void RamSpace::Filled(Segment& segment, ExtentList extents, Tally how) {
  context_.counters.Count(Tier::kRam, how);
  context_.counters.transient -= Padded(segment.size());
  if (!segment.on_ssd()) return inventory_.Move(segment, RamOnly{std::move(extents)});
  SsdCopy copy = segment.ssd();
  copy.failed_reads = 0;
  copy.unverified = false;
  inventory_.Move(segment, RamAndSsd{std::move(extents), std::move(copy)});
}

void RamSpace::Vacate(Segment& segment) {
  if (!segment.in_ram()) context_.counters.transient -= Padded(segment.size());
  if (segment.is<Queued>()) ssd_.Dequeue(segment, Tally::kRefusedRamNeeded);
  allocator_.Free(segment.ram());
  inventory_.Move(segment, segment.on_ssd() ? Residency(SsdOnly{segment.ssd()}) : Nowhere{});
}

bool RamSpace::EvictOne(Tally why) {
  Segment* victim = inventory_.Victim(Pool::kRam);
  if (victim != nullptr) Evict(*victim, why);
  return victim != nullptr;
}

void RamSpace::Evict(Segment& victim, Tally why) {
  context_.counters.Count(Tier::kRam, why);
  context_.Log(
      victim.on_ssd() ? Action::kDemote : Action::kEvict, Tier::kRam, FactsOf(victim),
      inventory_.policy().WhyVictim(
          victim.leases() > 0 && !victim.delivered() ? Pool::kLeasedRam : Pool::kRam, victim.id()));
  Vacate(victim);
}

}  // namespace kvtier::daemon
