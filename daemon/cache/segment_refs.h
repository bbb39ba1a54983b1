// What loads and publishes have in common.
#pragma once

#include <vector>

#include "daemon/cache/tree.h"
#include "daemon/cache/types.h"

namespace kvtier::daemon {

// One segment of a transfer.
struct TransferItem {
  SegmentRef ref;
  size_t request_index = 0;
  Segment* segment = nullptr;
  Tier tier = Tier::kRam;      // The one that it is copied from or to.
  bool from_ssd = false;       // RAM lacked it when the load began.
  bool read_expected = false;  // Counted in the SSD's queue, and not fetched yet.
};

absl::Status CheckShard(const Shape& shape, uint32_t shard);

// Checks the groups, and returns the segments in order of position, without `segment` set. Errors
// name the request's `field`.
absl::StatusOr<std::vector<TransferItem>> ItemsByPosition(const Shape& shape,
                                                          const std::vector<SegmentRef>& refs,
                                                          std::string_view field);

// Paces one transfer's copies.
class CopyWindow {
 public:
  CopyWindow() = default;
  CopyWindow(const CacheConfig& config, Site site)
      : size_(site.on_device ? config.device_copy_window : config.copy_window) {}

  // Copies are ordered in batches, which spreads a completion's cost over many small segments.
  Bytes batch() const { return size_ / 4; }
  // Two batches are always allowed in flight, so that large segments overlap too.
  bool HasRoom(size_t batches, Bytes bytes) const { return batches < 2 || bytes < size_; }

 private:
  Bytes size_;
};

}  // namespace kvtier::daemon
