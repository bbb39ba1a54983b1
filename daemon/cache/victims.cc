#include "daemon/cache/victims.h"

namespace kvtier::daemon {

bool KeepsReserveWithout(const Segment& segment, Resource tier) {
  const Tenant& tenant = TenantOf(segment);
  const Bytes size = TotalSize(tier == Resource::kSsd ? segment.ssd().extents : segment.ram());
  return tenant.used[tier] >= tenant.ReserveOf(tier) + size.count();
}

Segment* Victims::Of(const Tenant& tenant) const {
  const std::optional<SegmentId> id = inventory_.policy().Victim(pool_, tenant.id, store_);
  return id ? &inventory_[*id] : nullptr;
}

Segment* Victims::BeyondReserve(const Tenant& tenant) const {
  Segment* victim = Of(tenant);
  return victim != nullptr && KeepsReserveWithout(*victim, tier()) ? victim : nullptr;
}

// Being idle does not make a segment worthless: on an SSD, an active tenant's may be far older.
Segment* Victims::IdleOr(Segment* of_active, Resource resource) const {
  Segment* of_idle = nullptr;
  tenants_.OfferIdle(
      resource, [&](const Tenant& idle) { return (of_idle = BeyondReserve(idle)) != nullptr; });
  if (of_idle == nullptr) return of_active;
  const bool idle_goes = of_active == nullptr ||
                         tenants_.IsWithinShare(TenantOf(*of_active), resource) ||
                         inventory_.policy().GoesBefore(pool_, of_idle->id(), of_active->id());
  return idle_goes ? of_idle : of_active;
}

Victims::Choice Victims::For(const Need& need) const {
  if (need.tenant.WouldPassLimit(need.resource, need.resource == Resource::kRam ? need.amount : 0))
    return {Of(need.tenant)};
  Choice choice;
  tenants_.OfferActive(need, [&](const Tenant& other) {
    choice.segment = BeyondReserve(other);
    if (choice.segment != nullptr) return true;
    choice.passed_over = true;
    choice.worth_a_wait = choice.worth_a_wait || other.has_transfers();
    return false;
  });
  choice.segment =
      IdleOr(choice.segment != nullptr ? choice.segment : Of(need.tenant), need.resource);
  return choice;
}

Segment* Victims::OfAnyone() const {
  Segment* victim = nullptr;
  tenants_.OfferActive(
      tier(), [&](const Tenant& active) { return (victim = BeyondReserve(active)) != nullptr; });
  victim = IdleOr(victim, tier());
  for (auto next = tenants_.all().begin(); victim == nullptr && next != tenants_.all().end();
       ++next)
    victim = Of(next->second);
  return victim;
}

}  // namespace kvtier::daemon
