#pragma once

#include <vector>

#include "daemon/cache/tree.h"
#include "kvtier/results.h"
#include "policy/routing.h"

namespace kvtier::daemon {

// The first position whose segment `group` needs to take an engine from `have` to `length`.
uint32_t FirstNeeded(const Group& group, uint32_t have, uint32_t length);

// The longest length that satisfies every group on every shard; `have` if there is none beyond it.
// Unless `ssd_serves`, what only the SSD has does not count.
Hit LongestHit(const Namespace& space, const std::vector<Node*>& chain, uint32_t have,
               bool ssd_serves);

// Every length beyond `have` that does, in ascending order.
std::vector<RouteOption> RouteOptions(const Namespace& space, const std::vector<Node*>& chain,
                                      uint32_t have, bool ssd_serves);

struct PlacedSegment {
  uint32_t position;
  Segment* segment;
};

// The segments of a hit of `length`, by position and then by slot.
std::vector<PlacedSegment> SegmentsOfHit(const Namespace& space, const std::vector<Node*>& chain,
                                         uint32_t have, uint32_t length);

// A position that needs no segment of its own counts for the tier of the next one that does.
Hit DescribeHit(const std::vector<PlacedSegment>& segments, uint32_t have);

// What the engine may use when a restore from `have` to `length` got only as far as `reached`. A
// window or a snapshot from further on is of no use there.
uint32_t UsableLength(const Shape& shape, uint32_t have, uint32_t length, uint32_t reached);

}  // namespace kvtier::daemon
