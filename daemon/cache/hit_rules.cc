#include "daemon/cache/hit_rules.h"

#include <algorithm>

namespace kvtier::daemon {
namespace {

Tier FastestTier(const Segment& segment) {
  if (segment.gpu == GpuState::kPresent) return Tier::kGpu;
  return segment.ram == RamState::kPresent ? Tier::kRam : Tier::kSsd;
}

bool HasEveryShard(const Namespace& space, const Node* node, size_t group) {
  if (node == nullptr) return false;
  for (size_t slot = space.FirstSlot(group); slot < space.FirstSlot(group + 1); ++slot) {
    if (node->StoredAt(slot) == nullptr) return false;
  }
  return true;
}

}  // namespace

uint32_t FirstNeeded(const Group& group, uint32_t have, uint32_t length) {
  if (group.rule == HitRule::kEverySegment) return have;
  const uint32_t window = group.rule == HitRule::kSnapshot ? 1 : group.window_segments;
  return length - std::min(window, length - have);
}

uint32_t LongestHit(const Namespace& space, const std::vector<Node*>& chain, uint32_t have) {
  const std::vector<Group>& groups = space.shape().groups;
  std::vector<uint32_t> unbroken_from(groups.size(), have);
  uint32_t longest = have;
  for (uint32_t length = have + 1; length <= chain.size(); ++length) {
    bool satisfied = true;
    for (size_t group = 0; group < groups.size(); ++group) {
      if (!HasEveryShard(space, chain[length - 1], group)) {
        if (groups[group].rule == HitRule::kEverySegment) return longest;
        unbroken_from[group] = length;
      }
      satisfied = satisfied && unbroken_from[group] <= FirstNeeded(groups[group], have, length);
    }
    if (satisfied) longest = length;
  }
  return longest;
}

std::vector<PlacedSegment> SegmentsOfHit(const Namespace& space, const std::vector<Node*>& chain,
                                         uint32_t have, uint32_t length) {
  std::vector<PlacedSegment> segments;
  segments.reserve(length - have);
  for (uint32_t position = have; position < length; ++position) {
    for (size_t slot = 0; slot < space.slot_count(); ++slot) {
      if (position < FirstNeeded(space.shape().groups[space.GroupOf(slot)], have, length)) continue;
      segments.push_back({position, chain[position]->at(slot)});
    }
  }
  return segments;
}

Hit DescribeHit(const std::vector<PlacedSegment>& segments, uint32_t have) {
  Hit hit{.length = have};
  for (auto next = segments.begin(); next != segments.end();) {
    const uint32_t position = next->position;
    Tier slowest = Tier::kGpu;
    for (; next != segments.end() && next->position == position; ++next)
      slowest = std::max(slowest, FastestTier(*next->segment));
    if (hit.tiers.empty() || hit.tiers.back().tier != slowest) hit.tiers.push_back({slowest, 0});
    hit.tiers.back().positions += position + 1 - hit.length;
    hit.length = position + 1;
  }
  return hit;
}

uint32_t UsableLength(const Shape& shape, uint32_t have, uint32_t length, uint32_t reached) {
  const bool all_from_start =
      std::all_of(shape.groups.begin(), shape.groups.end(),
                  [&](const Group& group) { return FirstNeeded(group, have, length) == have; });
  return all_from_start ? reached : have;
}

}  // namespace kvtier::daemon
