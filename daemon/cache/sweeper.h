#pragma once

#include <vector>

#include "daemon/cache/namespaces.h"
#include "daemon/cache/sweep.h"
#include "daemon/cache/tiers.h"

namespace kvtier::daemon {

// Carries out sweeps, a slice at a time. It spares what is leased or in a transfer.
class Sweeper {
 public:
  Sweeper(Tiers& tiers, Namespaces& spaces) : tiers_(tiers), spaces_(spaces) {}

  // Returns false when the sweep is done.
  bool Continue(Sweep& sweep);
  // Removes outdated segments that had to be spared, once they are out of use.
  void Tick();
  // Removes all of its segments at once, or none if any is pinned or in use.
  void Evict(const Namespace& space);

 private:
  void Visit(Segment& segment, Sweep& sweep);
  void Remove(Segment& segment, Sweep& sweep, Tally why = Tally::kEvictedByOperator);
  bool EvictDown(Sweep& sweep);
  void VisitChains(Sweep& sweep);

  Tiers& tiers_;
  Namespaces& spaces_;
  std::vector<SegmentId> spared_;
  Time next_retry_;
};

}  // namespace kvtier::daemon
