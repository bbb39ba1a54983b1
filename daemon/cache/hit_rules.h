// Finds how much of a prompt is a hit. `chain` has the node of each position, or null, and `have`
// is the number of leading positions that the engine has already.
#pragma once

#include <vector>

#include "daemon/cache/tree.h"
#include "daemon/cache/types.h"
#include "kvtier/results.h"
#include "policy/routing.h"

namespace kvtier::daemon {

// Which copies are of use to the workers that will load a hit.
class Reach {
 public:
  // Only the `serving` stores count. `pools` must fit the namespace.
  Reach(const Namespace& space, StoreSet serving, const LoaderPools& pools);

  bool Serves(const Segment* segment) const {
    return segment != nullptr && (segment->in_ram() || ServesFromSsd(*segment));
  }
  bool ServesFromSsd(const Segment& segment) const {
    return segment.on_ssd() && (serving_ >> segment.ssd().store & 1) != 0;
  }
  // The GPU tier only if each worker that loads the segment has it in its own GPU's pool.
  Tier FastestTier(const Segment& segment) const {
    if (!pools_by_slot_.empty() &&
        (pools_by_slot_[segment.slot()] & ~uint32_t{segment.gpus()}) == 0)
      return Tier::kGpu;
    return segment.in_ram() ? Tier::kRam : Tier::kSsd;
  }

 private:
  StoreSet serving_;
  std::vector<uint32_t> pools_by_slot_;  // A GpuSet, and a higher bit for a worker without a pool.
};

// The first position whose segment `group` needs to take an engine from `have` to `length`.
uint32_t FirstNeeded(const Group& group, uint32_t have, uint32_t length);

// The longest length that satisfies every group on every shard; `have` if there is none beyond it.
Hit LongestHit(const Namespace& space, const std::vector<Node*>& chain, uint32_t have,
               const Reach& reach);

// Every such length beyond `have`, in ascending order.
std::vector<RouteOption> RouteOptions(const Namespace& space, const std::vector<Node*>& chain,
                                      uint32_t have, const Reach& reach);

struct PlacedSegment {
  uint32_t position;
  Segment* segment;
};

// The segments of a hit of `length`, by position and then by slot.
std::vector<PlacedSegment> SegmentsOfHit(const Namespace& space, const std::vector<Node*>& chain,
                                         uint32_t have, uint32_t length);

// A position that needs no segment of its own counts for the tier of the next one that does.
Hit DescribeHit(const std::vector<PlacedSegment>& segments, uint32_t have, const Reach& reach);

// What the engine may use when a restore from `have` to `length` got only as far as `reached`. A
// window or a snapshot from further on is of no use there.
uint32_t UsableLength(const Shape& shape, uint32_t have, uint32_t length, uint32_t reached);

}  // namespace kvtier::daemon
