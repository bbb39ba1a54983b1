#include "policy/routing.h"

namespace kvtier {
namespace {

struct Price {
  double saving() const { return prefill - kRestoreMargin * (restore + queue); }
  Price operator-(const Price& other) const {
    return {prefill - other.prefill, std::max(restore - other.restore, 0.0),
            std::max(queue - other.queue, 0.0)};
  }
  Terms terms() const {
    return {.prefill_seconds = prefill, .restore_seconds = restore, .queue_seconds = queue};
  }

  double prefill = 0;
  double restore = 0;
  double queue = 0;
};

}  // namespace

Route CheapestRoute(const Costs& costs, Time now, SpaceId space, uint32_t offset,
                    EngineState engine, std::span<const RouteOption> options) {
  const uint32_t have = engine.have;
  const Tokens per_position = costs.facts(space).tokens_per_segment;
  const PrefillCurve& curve = costs.Prefill(space);
  // A prefill waits too, so only the wait beyond the engine's own counts against a restore. Copies
  // from memory queue only in a burst of requests, whose prefills would queue for longer.
  PerTier<double> queues;
  queues[Tier::kSsd] = std::max(
      costs.speeds[Tier::kSsd].QueueSeconds(now) * engine.share_of_queue - engine.prefill_queue,
      0.0);

  Route route{.length = have};
  Price best;
  Price price;
  for (const RouteOption& option : options) {
    price = {
        curve.SecondsFor(per_position * (offset + have), per_position * (option.length - have))};
    // The tiers work side by side, so the slowest decides. What the SSD reads, RAM then copies.
    PerTier<Work> work = option.work;
    work[Tier::kRam] += work[Tier::kSsd];
    for (const Tier tier : kTiers) {
      const bool waits = work[tier].segments > 0 || (tier == Tier::kSsd && option.awaited > 0);
      const double restore = costs.speeds[tier].SecondsFor(work[tier]);
      if (waits && restore + queues[tier] > price.restore + price.queue)
        price = {price.prefill, restore, queues[tier]};
    }
    if (price.saving() < best.saving()) continue;
    best = price;
    route.length = option.length;
  }
  route.taken = {true, Reason::kFasterThanPrefill, best.terms()};
  const Price rest = price - best;
  route.declined = {false,
                    rest.prefill >= kRestoreMargin * rest.restore ? Reason::kQueueTooLong
                                                                  : Reason::kSlowerThanPrefill,
                    rest.terms()};
  return route;
}

}  // namespace kvtier
