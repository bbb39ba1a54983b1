#include "daemon/cache/tenants.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <utility>

namespace kvtier::daemon {
namespace {

constexpr std::array kResources = {Resource::kRam, Resource::kSsd, Resource::kEntries};

TierQuota QuotaFor(const Quota& quota, Resource resource) {
  if (resource == Resource::kEntries) return {};
  return resource == Resource::kRam ? quota.ram : quota.ssd;
}

// Negative within the reserve.
double LoadOf(const Tenant& tenant, Resource resource, uint64_t more = 0) {
  return (static_cast<double>(tenant.used[resource] + more) -
          static_cast<double>(tenant.ReserveOf(resource))) /
         tenant.quota.weight;
}

}  // namespace

uint64_t Tenant::ReserveOf(Resource resource) const {
  return QuotaFor(quota, resource).reserve.count();
}

bool Tenant::WouldPassLimit(Resource resource, uint64_t more) const {
  const std::optional<Bytes> limit = QuotaFor(quota, resource).limit;
  return limit && used[resource] + more > limit->count();
}

uint64_t Tenant::CeilingOf(Resource resource) const {
  return std::max(QuotaFor(quota, resource).limit.value_or(Bytes(UINT64_MAX)).count(),
                  used[resource]);
}

std::string Tenant::ShortName() const {
  constexpr size_t kLongest = 1024;
  if (name.size() <= kLongest) return name;
  size_t end = kLongest;
  while (end > 0 && (name[end] & 0xC0) == 0x80) --end;  // Not within a UTF-8 character.
  return fmt::format("{}... ({})", name.substr(0, end), Index(id));
}

Tenants::Tenants(const Quotas& quotas, Duration idle_time) : idle_time_(idle_time) {
  Named("");
  for (const auto& [name, quota] : quotas) Configure(name, quota);
}

Tenant* Tenants::Find(std::string_view name) {
  const auto found = by_name_.find(name);
  return found == by_name_.end() ? nullptr : &found->second;
}

Tenant& Tenants::Named(std::string_view name) {
  if (Tenant* known = Find(name)) return *known;
  if (free_ids_.empty()) {
    free_ids_.push_back(static_cast<TenantId>(slots_.size()));
    slots_.emplace_back();
  }
  Tenant& tenant =
      by_name_.emplace(name, Tenant{free_ids_.back(), std::string(name)}).first->second;
  free_ids_.pop_back();
  slots_[Index(tenant.id)].tenant = &tenant;
  return tenant;
}

void Tenants::ForgetIfUnused(Tenant& tenant) {
  if (tenant.configured || !tenant.spaces.empty() || tenant.name.empty()) return;
  MarkStale(tenant);
  slots_[Index(tenant.id)].tenant = nullptr;
  free_ids_.push_back(tenant.id);
  by_name_.erase(by_name_.find(tenant.name));
}

void Tenants::Configure(std::string_view name, const std::optional<Quota>& quota) {
  Tenant& tenant = Named(name);
  tenant.quota = quota.value_or(Quota());
  tenant.configured = quota.has_value();
  std::erase(configured_, &tenant);
  if (quota) configured_.push_back(&tenant);
  MarkStale(tenant);
  ForgetIfUnused(tenant);
}

void Tenants::Add(Tenant& tenant, Resource resource, uint64_t amount) {
  tenant.used[resource] += amount;
  MarkStale(tenant, resource);
}

void Tenants::NoteActive(Tenant& tenant, UnixTime when, UnixTime now) {
  tenant.last_active = std::max(tenant.last_active, when);
  if (tenant.active) return;
  tenant.active = now - tenant.last_active < idle_time_;
  MarkStale(tenant);
}

void Tenants::Tick(UnixTime now) {
  if (now < next_tick_) return;
  next_tick_ = now + std::chrono::seconds(1);
  for (const Slot& slot : slots_) {
    Tenant* tenant = slot.tenant;
    if (tenant == nullptr || !tenant->active || now - tenant->last_active < idle_time_) continue;
    tenant->active = false;
    MarkStale(*tenant);
  }
}

void Tenants::MarkStale(const Tenant& tenant, Resource resource) {
  if (!std::exchange(slots_[Index(tenant.id)].is_stale[resource], true))
    orders_[resource].stale.push_back(tenant.id);
}

void Tenants::MarkStale(const Tenant& tenant) {
  for (const Resource resource : kResources) MarkStale(tenant, resource);
}

const Tenants::Order& Tenants::OrderOf(Resource resource) {
  Order& order = orders_[resource];
  const auto count = [&](const Place& place, bool add) {
    if (place.weight == 0) return;
    add ? (void)order.places.insert(place) : (void)order.places.erase(place);
    for (Sum* sum : {&order.of_all, place.active ? &order.of_active : nullptr}) {
      if (sum == nullptr) continue;
      *sum = add ? Sum{sum->excess + place.excess, sum->weight + place.weight}
                 : Sum{sum->excess - place.excess, sum->weight - place.weight};
    }
  };
  for (const TenantId id : order.stale) {
    Slot& slot = slots_[Index(id)];
    slot.is_stale[resource] = false;
    count(std::exchange(slot.place[resource], {}), false);
    const Tenant* tenant = slot.tenant;
    if (tenant == nullptr || tenant->used[resource] <= tenant->ReserveOf(resource)) continue;
    slot.place[resource] = {tenant->active,
                            tenant->active ? -LoadOf(*tenant, resource)
                                           : static_cast<double>(tenant->last_active.count()),
                            id, tenant->quota.weight,
                            tenant->used[resource] - tenant->ReserveOf(resource)};
    count(slot.place[resource], true);
  }
  order.stale.clear();
  return order;
}

void Tenants::OfferIdle(Resource resource, Take take) {
  for (const Place& place : OrderOf(resource).places) {
    if (place.active || take(*slots_[Index(place.id)].tenant)) return;
  }
}

void Tenants::OfferActive(Resource resource, Take take) {
  const absl::btree_set<Place>& places = OrderOf(resource).places;
  for (auto next = places.lower_bound({true, -HUGE_VAL}); next != places.end(); ++next) {
    if (take(*slots_[Index(next->id)].tenant)) return;
  }
}

void Tenants::OfferActive(const Need& need, Take take) {
  const Tenant& own = need.tenant;
  const Sum& active = OrderOf(need.resource).of_active;
  const Place& own_place = slots_[Index(own.id)].place[need.resource];
  const double mean =
      static_cast<double>(active.excess + need.unused) /
      static_cast<double>(active.weight + (own_place.active ? 0 : own.quota.weight));
  const double wanted = LoadOf(own, need.resource, need.amount);
  // A tenant can always have its reserve, and one segment, however many tenants there are.
  const double spared = wanted <= 0 || own.used[need.resource] == 0 ? 0 : std::max(mean, wanted);
  OfferActive(need.resource, [&](const Tenant& other) {
    return LoadOf(other, need.resource) <= spared || (&other != &own && take(other));
  });
}

bool Tenants::IsWithinShare(const Tenant& tenant, Resource resource) {
  const Sum& all = OrderOf(resource).of_all;
  return LoadOf(tenant, resource) * static_cast<double>(all.weight) <=
         static_cast<double>(all.excess);
}

bool Tenants::HasRival(const Tenant& tenant) {
  const Sum& active = OrderOf(Resource::kEntries).of_active;
  const Place& own = slots_[Index(tenant.id)].place[Resource::kEntries];
  return active.weight > (own.active ? own.weight : 0);
}

uint64_t Tenants::NextWriteTurn(Tenant& tenant, Bytes size) const {
  return tenant.write_turn =
             std::max(tenant.write_turn, write_clock_) + size.count() / tenant.quota.weight;
}

}  // namespace kvtier::daemon
