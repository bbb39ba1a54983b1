#include "daemon/cache/hit_rules.h"

#include <algorithm>

namespace kvtier::daemon {
namespace {

Tier FastestTier(const Segment& segment) {
  if (segment.gpu == GpuState::kPresent) return Tier::kGpu;
  return segment.ram == RamState::kPresent ? Tier::kRam : Tier::kSsd;
}

[[gnu::always_inline]] inline bool HasEveryShard(const Namespace& space, const Node* node,
                                                 size_t group, bool ssd_serves) {
  if (node == nullptr) return false;
  for (size_t slot = space.FirstSlot(group); slot < space.FirstSlot(group + 1); ++slot) {
    const Segment* segment = node->StoredAt(slot);
    if (segment == nullptr || !(ssd_serves || segment->ram == RamState::kPresent)) return false;
  }
  return true;
}

// Calls `visit` with each length beyond `have` that satisfies every group on every shard.
void ForEachHit(const Namespace& space, const std::vector<Node*>& chain, uint32_t have,
                bool ssd_serves, const auto& visit) {
  const std::vector<Group>& groups = space.shape().groups;
  std::vector<uint32_t> unbroken_from(groups.size(), have);
  for (uint32_t length = have + 1; length <= chain.size(); ++length) {
    bool satisfied = true;
    for (size_t group = 0; group < groups.size(); ++group) {
      if (!HasEveryShard(space, chain[length - 1], group, ssd_serves)) {
        if (groups[group].rule == HitRule::kEverySegment) return;
        unbroken_from[group] = length;
      }
      satisfied = satisfied && unbroken_from[group] <= FirstNeeded(groups[group], have, length);
    }
    if (satisfied) visit(length);
  }
}

}  // namespace

uint32_t FirstNeeded(const Group& group, uint32_t have, uint32_t length) {
  if (group.rule == HitRule::kEverySegment) return have;
  const uint32_t window = group.rule == HitRule::kSnapshot ? 1 : group.window_segments;
  return length - std::min(window, length - have);
}

uint32_t LongestHit(const Namespace& space, const std::vector<Node*>& chain, uint32_t have,
                    bool ssd_serves) {
  uint32_t longest = have;
  ForEachHit(space, chain, have, ssd_serves, [&](uint32_t length) { longest = length; });
  return longest;
}

std::vector<RouteOption> RouteOptions(const Namespace& space, const std::vector<Node*>& chain,
                                      uint32_t have, bool ssd_serves) {
  const std::vector<Group>& groups = space.shape().groups;
  // Each group's needed positions slide forward with the length.
  std::vector<std::pair<uint32_t, uint32_t>> counted(groups.size(), {have, have});
  std::vector<RouteOption> options;
  PerTier<Work> work;
  uint64_t awaited = 0;
  const auto count = [&](size_t group, uint32_t position, bool add) {
    for (size_t slot = space.FirstSlot(group); slot < space.FirstSlot(group + 1); ++slot) {
      const Segment& segment = *chain[position]->at(slot);
      const bool coming = FastestTier(segment) == Tier::kSsd &&
                          (segment.promised || segment.ram == RamState::kReading);
      if (coming) add ? ++awaited : --awaited;
      Work& in_tier = work[coming ? Tier::kRam : FastestTier(segment)];
      add ? in_tier += {1, segment.size()} : in_tier -= {1, segment.size()};
    }
  };
  ForEachHit(space, chain, have, ssd_serves, [&](uint32_t length) {
    for (size_t group = 0; group < groups.size(); ++group) {
      uint32_t& from = counted[group].first;
      uint32_t& to = counted[group].second;
      const uint32_t first = FirstNeeded(groups[group], have, length);
      for (; from < std::min(first, to); ++from) count(group, from, false);
      for (from = first, to = std::max(to, first); to < length; ++to) count(group, to, true);
    }
    options.push_back({length, work, awaited});
  });
  return options;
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
