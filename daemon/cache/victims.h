#pragma once

#include "daemon/cache/inventory.h"

namespace kvtier::daemon {

// Chooses what to evict from RAM or the SSD. Tenants says whose segments may go, and the policy
// says which segment of a tenant's.
class Victims {
 public:
  struct Choice {
    Segment* segment = nullptr;
    // A tenant that should have given way has nothing that can leave at the moment.
    bool passed_over = false;
    bool worth_a_wait = false;  // That tenant has transfers, whose end may change this.
  };

  // `store` narrows Pool::kSsd to one store.
  Victims(Tenants& tenants, Inventory& inventory, Pool pool,
          std::optional<StoreId> store = std::nullopt)
      : tenants_(tenants), inventory_(inventory), pool_(pool), store_(store) {}

  // A tenant that would pass its limit makes room among its own segments.
  Choice For(const Need& need) const;
  Segment* Of(const Tenant& tenant) const;
  // For a budget that has to hold whatever it costs: reserves go last, but they do go.
  Segment* OfAnyone() const;

 private:
  Resource tier() const { return pool_ == Pool::kSsd ? Resource::kSsd : Resource::kRam; }
  Segment* BeyondReserve(const Tenant& tenant) const;
  Segment* IdleOr(Segment* of_active, Resource resource) const;

  Tenants& tenants_;
  Inventory& inventory_;
  const Pool pool_;
  const std::optional<StoreId> store_;
};

// Whether the tenant still has its reserve of `tier` after losing `segment` there.
bool KeepsReserveWithout(const Segment& segment, Resource tier);

}  // namespace kvtier::daemon
