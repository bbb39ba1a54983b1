#pragma once

#include "policy/types.h"

namespace kvtier::bench {

// In seconds.
struct DecisionTimes {
  // For one segment: to note a hit on it, to judge and place it when new, and to evict it.
  double hit = 0;
  double admission = 0;
  double eviction = 0;
  double longest_call = 0;  // The 99.99th percentile of single calls.
};

// Times the policy alone, as the cache core calls it, with `segments` stored on a full SSD.
DecisionTimes TimeDecisions(PolicyKind kind, size_t segments);

}  // namespace kvtier::bench
