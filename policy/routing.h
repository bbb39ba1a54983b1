// Decides how much of a stored prefix to restore, and how much the engine should prefill instead.
#pragma once

#include <span>

#include "policy/costs.h"
#include "policy/decisions.h"

namespace kvtier {

// A restore must be this many times faster than a prefill. A restore also delays later transfers,
// so without a margin a busy tier's queue would grow until the tier saved no time.
inline constexpr double kRestoreMargin = 1.25;

// A length at which every group's hit rule is met, and what restoring up to it takes.
struct RouteOption {
  uint32_t length = 0;
  PerTier<Work> work;
  // Of the work counted for RAM, the segments that another request is bringing from the SSD.
  uint64_t awaited = 0;
};

struct EngineState {
  uint32_t have = 0;          // The chain's positions that the engine already has.
  double prefill_queue = 0;   // The seconds of prefill that its earlier requests still need.
  double share_of_queue = 1;  // The part of the SSD's queue that its reads would wait for.
};

struct Route {
  uint32_t length = 0;
  Judgement taken;     // For the positions up to `length`.
  Judgement declined;  // For the stored positions beyond it, if there are any.
};

// Picks the length that minimises the time to queue, restore, and prefill the rest. `options`
// ascend by length. `offset` is the number of positions before the chain's first key.
Route CheapestRoute(const Costs& costs, Time now, SpaceId space, uint32_t offset,
                    EngineState engine, std::span<const RouteOption> options);

}  // namespace kvtier
