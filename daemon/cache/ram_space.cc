#include "daemon/cache/ram_space.h"

#include <utility>

#include "daemon/cache/idle_claims.h"

namespace kvtier::daemon {

bool RamSpace::Admits(const SegmentFacts& offered) {
  if (allocator_.free() >= offered.size) return true;
  const Segment* victim = inventory_.Victim(Pool::kRam);
  if (victim == nullptr || victim->ssd != SsdState::kAbsent) return true;
  const Judgement judgement =
      inventory_.policy().AdmitToRam(offered, victim->id, writes_.IsFree(offered.size));
  context_.Log(judgement.yes ? Action::kAdmit : Action::kRefuse, Tier::kRam, offered, judgement);
  return judgement.yes;
}

std::variant<ExtentList, RamSpace::Lack> RamSpace::Claim(Bytes size, Purpose purpose,
                                                         Patience& patience) {
  if (!patience.lacking_since) patience.lacking_since = context_.now;
  while (true) {
    if (std::optional<ExtentList> extents = allocator_.Allocate(size)) {
      CacheCounters& counters = context_.counters;
      counters.tiers[Tier::kRam].allocated += Padded(size);
      counters.transient += Padded(size);
      counters.transient_peak = std::max(counters.transient_peak, counters.transient);
      return *std::move(extents);
    }
    Segment* victim = inventory_.Victim(Pool::kRam);
    if (victim == nullptr && !std::exchange(patience.retried_stranded, true))
      writes_.QueueStranded();
    if (victim == nullptr && health_.serves() &&
        (purpose == Purpose::kLoad || (purpose == Purpose::kPublish && !writes_.working()))) {
      victim = inventory_.Victim(Pool::kLeasedRam);
    }
    if (victim == nullptr) return LackFor(purpose, patience);

    if (const auto spare =
            victim->ssd == SsdState::kPresent ? std::nullopt : inventory_.policy().SpareVictim();
        spare && writes_.Demote(*victim)) {
      victim = &inventory_[*spare];
    }
    if (victim->ssd != SsdState::kPresent) {
      if (purpose == Purpose::kReadAhead) return Lack::kForNow;
      const Time since = patience.waiting_since.value_or(context_.now);
      // A policy may have learnt, since it asked for the write, that the SSD is not worth a wait.
      const bool waits =
          context_.now - since < context_.config.patience ||
          (purpose == Purpose::kPublish &&
           inventory_.policy()
               .AdmitToSsd(victim->id, Occasion::kLeaving, writes_.IsFree({}).value_or(false))
               .yes);
      if (waits && writes_.Demote(*victim)) {
        patience.waiting_since = since;
        return Lack::kForWrite;
      }
    }
    Evict(*victim,
          victim->ssd == SsdState::kPresent ? Tally::kDemotedCapacity : Tally::kEvictedCapacity);
  }
}

RamSpace::Lack RamSpace::LackFor(Purpose purpose, Patience& patience) {
  if (purpose == Purpose::kReadAhead || purpose == Purpose::kSample) return Lack::kForNow;
  const bool is_news = !std::exchange(patience.asked_for_idle_claims, true);
  if (is_news || !starved_) starved_ = {patience.worker, is_news};
  const bool views_will_close = purpose == Purpose::kLoad && open_views_ > 0 &&
                                context_.now - last_view_opened_ <= kIdleClaimTime;
  return is_news || views_will_close || running_ > health_.stuck_reads() || writes_.working()
             ? Lack::kForNow
             : Lack::kForGood;
}

void RamSpace::Unclaim(const ExtentList& extents) {
  context_.counters.transient -= TotalSize(extents);
  allocator_.Free(extents);
}

void RamSpace::Filled(Segment& segment, Tally how) {
  context_.counters.Count(Tier::kRam, how);
  context_.counters.transient -= Padded(segment.size());
  segment.ram = RamState::kPresent;
  segment.delivered = segment.passed_over = segment.unverified = false;
  ++context_.counters.tiers[Tier::kRam].segments;
}

void RamSpace::Vacate(Segment& segment) {
  if (segment.ram == RamState::kPresent) {
    --context_.counters.tiers[Tier::kRam].segments;
  } else {
    context_.counters.transient -= Padded(segment.size());
  }
  if (segment.ssd == SsdState::kQueued) writes_.Dequeue(segment, Tally::kRefusedRamNeeded);
  allocator_.Free(std::exchange(segment.ram_extents, {}));
  segment.ram = RamState::kAbsent;
  inventory_.Settle(segment);
}

bool RamSpace::EvictOne(Tally why) {
  Segment* victim = inventory_.Victim(Pool::kRam);
  if (victim != nullptr) Evict(*victim, why);
  return victim != nullptr;
}

void RamSpace::Evict(Segment& victim, Tally why) {
  context_.counters.Count(Tier::kRam, why);
  context_.Log(
      victim.ssd == SsdState::kPresent ? Action::kDemote : Action::kEvict, Tier::kRam,
      FactsOf(victim),
      inventory_.policy().WhyVictim(
          victim.leases > 0 && !victim.delivered ? Pool::kLeasedRam : Pool::kRam, victim.id));
  Vacate(victim);
}

}  // namespace kvtier::daemon
