#pragma once

#include <vector>

#include "daemon/cache/namespaces.h"
#include "daemon/cache/ram_space.h"
#include "daemon/cache/sweep.h"

namespace kvtier::daemon {

// Carries out sweeps, a slice at a time. It leaves alone what is leased or in a transfer.
class Sweeper {
 public:
  Sweeper(CoreContext& context, Inventory& inventory, SsdTier& ssd, RamSpace& ram,
          Namespaces& spaces)
      : context_(context), inventory_(inventory), ssd_(ssd), ram_(ram), spaces_(spaces) {}

  // Returns false when the sweep is done.
  bool Continue(Sweep& sweep);
  // Removes outdated segments that had to be spared, once they are out of use.
  void Tick();
  // Removes all of a namespace's segments at once, or none if any is pinned or in use.
  void Evict(const Namespace& space);
  // Evicts one segment from `store`, or from any store; false if all are in use or pinned. If
  // nothing else can go, a chain first loses the part of its tip that lies in RAM or on other
  // stores. With `tenant`, only that tenant's segments go.
  bool ShrinkSsd(std::optional<StoreId> store, const Tenant* tenant = nullptr);
  // Evicts a little from the tenants that are over a limit, which a restart or an operator has
  // lowered.
  void TrimToLimits();
  // Whether TrimToLimits has more to evict at once.
  bool is_trimming() const { return trimming_; }

 private:
  void Visit(Segment& segment, Sweep& sweep);
  void Remove(Segment& segment, Sweep& sweep, Tally why = Tally::kEvictedByOperator);
  enum class Trim : uint8_t { kStuck, kAwaitsWrite, kMore };
  Trim TrimOne(const Tenant& tenant);
  // Looks at up to `unseen` segments for a tip that keeps a copy on the SSD from leaving, and
  // removes it.
  bool RemoveTip(std::optional<StoreId> store, const Tenant* tenant, size_t& unseen);
  bool EvictDown(Sweep& sweep);
  void VisitChains(Sweep& sweep);

  CoreContext& context_;
  Inventory& inventory_;
  SsdTier& ssd_;
  RamSpace& ram_;
  Namespaces& spaces_;
  std::vector<SegmentId> spared_;
  Time next_retry_;
  Time next_trim_;
  bool trimming_ = false;
  Time next_search_;  // For tips, on behalf of limits.
  size_t unseen_for_limits_ = 0;
  size_t next_tip_ = 0;  // Where ShrinkSsd goes on looking.
};

}  // namespace kvtier::daemon
