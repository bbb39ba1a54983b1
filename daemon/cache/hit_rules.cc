#include "daemon/cache/hit_rules.h"

#include <algorithm>
#include <span>

namespace kvtier::daemon {
namespace {

bool HasEveryShard(const Namespace& space, const Node* node, size_t group, const Reach& reach) {
  if (node == nullptr) return false;
  for (size_t slot = space.FirstSlot(group); slot < space.FirstSlot(group + 1); ++slot) {
    if (!reach.Serves(node->at(slot))) return false;
  }
  return true;
}

void Extend(Hit& hit, uint32_t length, Tier tier) {
  if (hit.tiers.empty() || hit.tiers.back().tier != tier) hit.tiers.push_back({tier, 0});
  hit.tiers.back().positions += length - hit.length;
  hit.length = length;
}

// Where every position needs every slot, one pass does.
Hit LongestUnbrokenHit(size_t slots, const std::vector<Node*>& chain, uint32_t have,
                       const Reach& reach) {
  Hit hit{.length = have};
  for (const Node* node : std::span(chain).subspan(have)) {
    if (node == nullptr || node->slots.size() < slots) break;
    Tier slowest = Tier::kGpu;
    for (const Segment* segment : node->slots) {
      if (!reach.Serves(segment)) return hit;
      slowest = std::max(slowest, reach.FastestTier(*segment));
    }
    Extend(hit, hit.length + 1, slowest);
  }
  return hit;
}

// Calls `visit` with each length beyond `have` that satisfies every group on every shard.
void ForEachHit(const Namespace& space, const std::vector<Node*>& chain, uint32_t have,
                const Reach& reach, const auto& visit) {
  const std::vector<Group>& groups = space.shape().groups;
  std::vector<uint32_t> unbroken_from(groups.size(), have);
  for (uint32_t length = have + 1; length <= chain.size(); ++length) {
    bool satisfied = true;
    for (size_t group = 0; group < groups.size(); ++group) {
      if (!HasEveryShard(space, chain[length - 1], group, reach)) {
        if (groups[group].rule == HitRule::kEverySegment) return;
        unbroken_from[group] = length;
      }
      satisfied = satisfied && unbroken_from[group] <= FirstNeeded(groups[group], have, length);
    }
    if (satisfied) visit(length);
  }
}

}  // namespace

Reach::Reach(const Namespace& space, StoreSet serving, const LoaderPools& pools)
    : serving_(serving), pools_by_slot_(pools.empty() ? 0 : space.slot_count()) {
  for (uint32_t shard = 0; !pools.empty() && shard < space.shape().shards(); ++shard) {
    const uint32_t bit = 1U << pools[pools.size() == 1 ? 0 : shard].value_or(8 * sizeof(GpuSet));
    for (size_t group = 0; group < space.shape().groups.size(); ++group)
      pools_by_slot_[space.SlotOf(group, shard)] |= bit;
  }
}

uint32_t FirstNeeded(const Group& group, uint32_t have, uint32_t length) {
  if (group.rule == HitRule::kEverySegment) return have;
  const uint32_t window = group.rule == HitRule::kSnapshot ? 1 : group.window_segments;
  return length - std::min(window, length - have);
}

Hit LongestHit(const Namespace& space, const std::vector<Node*>& chain, uint32_t have,
               const Reach& reach) {
  if (std::ranges::all_of(space.shape().groups,
                          [](const Group& group) { return group.rule == HitRule::kEverySegment; }))
    return LongestUnbrokenHit(space.slot_count(), chain, have, reach);
  uint32_t longest = have;
  ForEachHit(space, chain, have, reach, [&](uint32_t length) { longest = length; });
  return DescribeHit(SegmentsOfHit(space, chain, have, longest), have, reach);
}

std::vector<RouteOption> RouteOptions(const Namespace& space, const std::vector<Node*>& chain,
                                      uint32_t have, const Reach& reach) {
  const std::vector<Group>& groups = space.shape().groups;
  // Each group's needed positions slide forward with the length.
  std::vector<std::pair<uint32_t, uint32_t>> counted(groups.size(), {have, have});
  std::vector<RouteOption> options;
  PerTier<Work> work;
  uint64_t awaited = 0;
  const auto count = [&](size_t group, uint32_t position, bool add) {
    for (size_t slot = space.FirstSlot(group); slot < space.FirstSlot(group + 1); ++slot) {
      const Segment& segment = *chain[position]->at(slot);
      const bool coming = reach.FastestTier(segment) == Tier::kSsd &&
                          (segment.read_expected() || segment.is<Reading>());
      if (coming) add ? ++awaited : --awaited;
      Work& in_tier = work[coming ? Tier::kRam : reach.FastestTier(segment)];
      add ? in_tier += {1, segment.size()} : in_tier -= {1, segment.size()};
    }
  };
  ForEachHit(space, chain, have, reach, [&](uint32_t length) {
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

Hit DescribeHit(const std::vector<PlacedSegment>& segments, uint32_t have, const Reach& reach) {
  Hit hit{.length = have};
  for (auto next = segments.begin(); next != segments.end();) {
    const uint32_t position = next->position;
    Tier slowest = Tier::kGpu;
    for (; next != segments.end() && next->position == position; ++next)
      slowest = std::max(slowest, reach.FastestTier(*next->segment));
    Extend(hit, position + 1, slowest);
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
