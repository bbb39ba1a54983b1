#pragma once

#include <span>

#include "policy/costs.h"
#include "policy/decisions.h"

namespace kvtier {

// A restore must win by this factor. It also delays the transfers that come after it, and without a
// margin a busy tier fills up to the point where it saves nothing.
inline constexpr double kRestoreMargin = 1.25;

// A length at which every group's hit rule is met, and what restoring up to it takes.
struct RouteOption {
  uint32_t length = 0;
  PerTier<Work> work;
  // Of the work counted for RAM, the segments that another request is bringing from the SSD.
  uint64_t awaited = 0;
};

struct Route {
  uint32_t length = 0;
  Judgement taken;     // For the positions up to `length`.
  Judgement declined;  // For the stored positions beyond it, if there are any.
};

// The length with the least queueing, restoring and prefill of the rest. `options` ascend, and
// `offset` is the number of positions before the chain's first key.
Route CheapestRoute(const Costs& costs, Time now, SpaceId space, uint32_t offset, uint32_t have,
                    std::span<const RouteOption> options);

}  // namespace kvtier
