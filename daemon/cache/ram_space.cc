#include "daemon/cache/ram_space.h"

#include <utility>

#include "daemon/cache/idle_claims.h"

namespace kvtier::daemon {

bool RamSpace::Admits(Tenant& tenant, const SegmentFacts& offered,
                      std::optional<NumaIndex> numa_node) {
  const Need need{tenant, Resource::kRam, offered.size.count()};
  const bool evicts_early =
      numa_node && !ssd_.exists() && allocator_.free_on(*numa_node) < offered.size;
  if (allocator_.free() >= offered.size + (evicts_early ? Slack() : Bytes(0)) &&
      !tenant.WouldPassLimit(need.resource, need.amount))
    return true;
  const Segment* victim = victims().For(need).segment;
  if (victim == nullptr || !victim->is<RamOnly>()) return true;
  // What was lent is taken back whatever it is worth to the borrower.
  if (&TenantOf(*victim) != &tenant && TenantOf(*victim).active) return true;
  const Judgement judgement =
      inventory_.policy().AdmitToRam(offered, victim->id(), ssd_.IsFree(offered.size));
  if (judgement.yes || !offered.stands_for_prefix)  // Holds does not refuse the others.
    context_.Log(judgement.yes ? Action::kAdmit : Action::kRefuse, Tier::kRam, offered, judgement);
  return judgement.yes;
}

std::variant<ExtentList, RamSpace::Lack> RamSpace::Claim(Tenant& tenant, Bytes size,
                                                         Purpose purpose, Attempts& attempts) {
  if (!attempts.lacking_since) attempts.lacking_since = context_.now;
  const Need need{tenant, Resource::kRam, Padded(size).count()};
  if (Padded(size) > tenant.quota.ram.limit.value_or(Padded(size))) return Lack::kForGood;
  if (attempts.numa_node) MakeRoomOn(*attempts.numa_node, need, purpose);
  const uint64_t ceiling = tenant.CeilingOf(need.resource);
  while (true) {
    const bool at_limit = tenant.used[need.resource] + need.amount > ceiling;
    if (auto extents = at_limit ? std::nullopt : allocator_.Allocate(size, attempts.numa_node)) {
      context_.tenants.Add(tenant, need.resource, need.amount);
      CacheCounters& counters = context_.counters;
      counters.tiers[Tier::kRam].allocated += Padded(size);
      counters.transient += Padded(size);
      counters.transient_peak = std::max(counters.transient_peak, counters.transient);
      return *std::move(extents);
    }
    const Victims::Choice choice = VictimFor(need, purpose, attempts);
    Segment* victim = choice.segment;
    if (victim == nullptr) return LackFor(need, choice, purpose, attempts);
    if (purpose == Purpose::kPublish && PublishShouldWait(tenant, choice, attempts))
      return Lack::kForNow;

    if (const auto spare =
            victim->on_ssd() ? std::nullopt : inventory_.policy().SpareVictim(TenantOf(*victim).id);
        spare &&
        (&TenantOf(*victim) == &tenant ||
         KeepsReserveWithout(inventory_[*spare], Resource::kRam)) &&
        ssd_.Demote(*victim)) {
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
    const Tally loss = at_limit ? Tally::kEvictedTenantLimit : Tally::kEvictedCapacity;
    Evict(victim, victim->on_ssd() ? Tally::kDemotedCapacity : loss);
  }
}

bool RamSpace::PublishShouldWait(const Tenant& tenant, const Victims::Choice& choice,
                                 Attempts& attempts) {
  if (&TenantOf(*choice.segment) != &tenant) return false;
  // The tenant that owes the room may be able to give it as soon as its transfers end.
  if (choice.worth_a_wait && expects_completion()) {
    attempts.waiting_for_lender_since = attempts.waiting_for_lender_since.value_or(context_.now);
    if (context_.now - *attempts.waiting_for_lender_since < kIdleClaimTime) return true;
  }
  // If all of a flood's RAM were unwritten, other tenants' restores would wait for its writes.
  return tenant.unwritten.count() > tenant.used[Resource::kRam] / 2 && ssd_.working() &&
         context_.tenants.HasRival(tenant);
}

// Never worth a wait, nor the loss of a segment that the SSD might still take.
void RamSpace::MakeRoomOn(NumaIndex node, const Need& need, Purpose purpose) {
  const Bytes size(need.amount);
  constexpr int kMostEvictions = 64;
  const bool may_lose = !ssd_.exists() && purpose == Purpose::kPublish;
  for (int evicted = 0; evicted < kMostEvictions && allocator_.free_on(node) < size &&
                        allocator_.free() < size + Slack();
       ++evicted) {
    const auto [victim, passed_over, worth_a_wait] = victims().For(need);
    if (victim == nullptr || passed_over || !(victim->on_ssd() || may_lose)) return;
    Evict(victim, victim->on_ssd() ? Tally::kDemotedCapacity : Tally::kEvictedCapacity);
  }
}

Victims::Choice RamSpace::VictimFor(const Need& need, Purpose purpose, Attempts& attempts) {
  const Victims::Choice choice = victims().For(need);
  const bool is_urgent = purpose == Purpose::kLoad || purpose == Purpose::kPublish;
  const auto leased = [&]() -> Segment* {
    Segment* victim = is_urgent ? victims(Pool::kLeasedRam).For(need).segment : nullptr;
    return victim != nullptr && ssd_.Serves(*victim) ? victim : nullptr;
  };
  if (choice.segment != nullptr) {
    if (!choice.passed_over || &TenantOf(*choice.segment) != &need.tenant) return choice;
    // A borrower must not keep the room just by leasing all of it.
    if (Segment* lent = leased(); lent != nullptr && &TenantOf(*lent) != &need.tenant)
      return {lent};
    if (is_urgent) NoteStarved(attempts.worker, need, true);
    return choice;
  }
  if (!std::exchange(attempts.queued_unwritten_ancestors, true)) {
    ssd_.QueueUnwrittenAncestors();
  } else if (Segment* refused = inventory_.Victim(Pool::kUnwrittenAncestors);
             refused != nullptr && !refused->in_use() && !refused->pinned() && !ssd_.working() &&
             refused->as<RamOnly>().verdict == WriteVerdict::kDeclined &&
             (&TenantOf(*refused) == &need.tenant ||
              (choice.passed_over && KeepsReserveWithout(*refused, Resource::kRam)))) {
    return {
        refused};  // No store can take it. A gap in one prompt is better than RAM lost for good.
  }
  Segment* last_resort = purpose == Purpose::kPublish && ssd_.working() ? nullptr : leased();
  return last_resort != nullptr ? Victims::Choice{last_resort} : choice;
}

void RamSpace::NoteStarved(WorkerId worker, const Need& need, bool passed_over) {
  absl::btree_set<TenantId>& owing = starved_[worker];
  owing.insert(need.tenant.id);
  const auto add = [&](const Tenant& lender) {
    owing.insert(lender.id);
    return false;
  };
  if (passed_over) context_.tenants.OfferActive(need, add);
}

RamSpace::Lack RamSpace::LackFor(const Need& need, const Victims::Choice& choice, Purpose purpose,
                                 Attempts& attempts) {
  const Tenant& tenant = need.tenant;
  if (purpose == Purpose::kReadAhead || purpose == Purpose::kSample) return Lack::kForNow;
  const bool is_news = !std::exchange(attempts.asked_for_idle_claims, true);
  NoteStarved(attempts.worker, need, choice.passed_over);
  has_news_ = has_news_ || is_news;
  const bool views_will_close = purpose == Purpose::kLoad && open_views_ > 0 &&
                                context_.now - last_view_opened_ <= kIdleClaimTime;
  // Other tenants' transfers never stop on a busy machine, and free nothing that this one may take.
  const bool own_work = tenant.running > 0 || (tenant.unwritten > Bytes(0) && ssd_.working());
  return is_news || views_will_close || ((choice.worth_a_wait || own_work) && expects_completion())
             ? Lack::kForNow
             : Lack::kForGood;
}

void RamSpace::Unclaim(Tenant& tenant, const ExtentList& extents) {
  context_.counters.transient -= TotalSize(extents);
  Free(tenant, extents);
}

void RamSpace::Free(Tenant& tenant, const ExtentList& extents) {
  context_.tenants.Subtract(tenant, Resource::kRam, TotalSize(extents).count());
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
  Free(TenantOf(segment), segment.ram());
  inventory_.Move(segment, segment.on_ssd() ? Residency(SsdOnly{segment.ssd()}) : Nowhere{});
}

bool RamSpace::Evict(Segment* victim, Tally why) {
  if (victim == nullptr) return false;
  context_.counters.Count(Tier::kRam, why);
  context_.Log(victim->on_ssd() ? Action::kDemote : Action::kEvict, Tier::kRam, FactsOf(*victim),
               inventory_.policy().WhyVictim(
                   victim->leases() > 0 && !victim->delivered() ? Pool::kLeasedRam : Pool::kRam,
                   victim->id()));
  Vacate(*victim);
  return true;
}

}  // namespace kvtier::daemon
