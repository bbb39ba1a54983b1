// What the size estimator and the trace recorder need to know from the core.
#pragma once

#include <optional>

#include "daemon/cache/counters.h"
#include "policy/prefill_curve.h"
#include "policy/sizing/size_estimator.h"

namespace kvtier::daemon {

struct SizingFacts {
  // Differs between namespaces, and changes when a namespace is cleared or invalidated.
  uint64_t space = 0;
  PositionSize position;  // The mean of those that are stored. It has no bytes while none is.
  std::optional<PrefillCurve> prefill;  // If the namespace's workers have reported any.
  TierSizes sizes;
  PublishTotals published;
};

inline PublishTotals PublishTotalsOf(const CacheCounters& counters) {
  const auto& ram = counters.tiers[Tier::kRam].tallies;
  const uint64_t overdue = counters.overdue_segments;
  return {ram[Tally::kAdmittedPublish] + ram[Tally::kRefusedByPolicy] + overdue,
          overdue + counters.tiers[Tier::kSsd].tallies[Tally::kRefusedRamNeeded]};
}

}  // namespace kvtier::daemon
