// Cuts a transfer's segments into batches that each fit one staging area.
#pragma once

#include <algorithm>
#include <numeric>
#include <span>
#include <vector>

#include "base/errors.h"
#include "client/staging.h"

namespace kvtier::client {

// Indices into `segments`, in order of position.
template <typename Segment>
std::vector<size_t> ByPosition(std::span<const Segment> segments) {
  std::vector<size_t> order(segments.size());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(),
                   [&](size_t a, size_t b) { return segments[a].position < segments[b].position; });
  return order;
}

// Some segments, laid out back to back in a staging area.
struct StagedBatch {
  Staging::Area area;
  std::span<const size_t> indices;
  std::vector<Placement> placements;

  std::byte* at(size_t i) const {
    return area.memory.bytes().data() + placements[i].footprint.ranges.front().offset.count();
  }
};

// Takes the next batch off the front of `order`.
template <typename Byte>
absl::StatusOr<StagedBatch> NextBatch(Staging& staging,
                                      std::span<const SegmentBytes<Byte>> segments,
                                      std::span<const size_t>& order, Bytes limit = kStagingBatch) {
  std::vector<Placement> placements;
  Bytes total;
  for (const size_t index : order) {
    const Bytes size(segments[index].bytes.size());
    if (!placements.empty() && total + size > limit) break;
    placements.push_back(
        {segments[index].position, segments[index].group, nullptr, {.ranges = {{0, total, size}}}});
    total += size;
  }
  KVTIER_ASSIGN_OR_RETURN(Staging::Area area, staging.Take(total));
  for (Placement& placement : placements) placement.region = area.region;
  const std::span<const size_t> indices = order.first(placements.size());
  order = order.subspan(placements.size());
  return StagedBatch{std::move(area), indices, std::move(placements)};
}

inline TransferOptions Until(TransferOptions options, Time deadline) {
  options.timeout = deadline - Clock::now();
  return options;
}

}  // namespace kvtier::client
