// What loads and publishes have in common.
#pragma once

#include <vector>

#include "daemon/cache/tree.h"
#include "daemon/cache/types.h"

namespace kvtier::daemon {

// Copies are ordered in batches of about this size, which spreads a completion's cost over many
// small segments.
inline constexpr Bytes kCopyBatch = MiB(4);

// One segment of a transfer.
struct TransferItem {
  SegmentRef ref;
  size_t request_index = 0;
  Segment* segment = nullptr;
};

absl::Status CheckShard(const Shape& shape, uint32_t shard);

// Checks the groups, and returns the segments in order of position, without `segment` set. Errors
// name the request's `field`.
absl::StatusOr<std::vector<TransferItem>> ItemsByPosition(const Shape& shape,
                                                          const std::vector<SegmentRef>& refs,
                                                          std::string_view field);

// Whether a transfer with that much in flight may order another batch. Two are always allowed, so
// that large segments overlap too.
inline bool MayCopyMore(const CacheConfig& config, size_t batches, Bytes bytes) {
  return batches < 2 || bytes < config.copy_window;
}

}  // namespace kvtier::daemon
