#pragma once

#include <optional>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "kvtier/layout.h"
#include "storage/extent.h"

namespace kvtier {

// The layout of a worker's region, checked once to lie within the region's buffers. It turns block
// ids into the fewest contiguous copies, and touches no memory itself.
class Geometry {
 public:
  static absl::StatusOr<Geometry> Create(Layout layout, std::vector<Bytes> buffer_sizes);

  // The size of the segment that `footprint` holds, or why it does not lie within the region.
  absl::StatusOr<Bytes> Measure(const Footprint& footprint) const;

  size_t plane_count() const { return layout_.planes.size(); }
  // The mean size of a block's contiguous pieces; no value without a layout.
  std::optional<Bytes> MeanPiece() const;
  // Where planes [first, end) lie within a segment of `blocks` blocks.
  Extent PartOfPlanes(size_t first, size_t end, size_t blocks) const {
    return {bytes_before_plane_[first] * blocks,
            (bytes_before_plane_[end] - bytes_before_plane_[first]) * blocks};
  }

  // Calls `visit` for each contiguous copy of the bytes `part` of a segment, between `footprint` in
  // the region and `extents` in a tier. Adjacent runs merge. `footprint` must have passed Measure.
  void ForEachCopy(const Footprint& footprint, const ExtentList& extents, Extent part,
                   absl::FunctionRef<void(const Range& in_region, Bytes tier_offset)> visit) const;

 private:
  using RunVisitor = absl::FunctionRef<void(const Range&)>;

  void ForEachBlockRun(const std::vector<uint32_t>& blocks, Extent part, RunVisitor visit) const;

  Layout layout_;
  std::vector<Bytes> buffer_sizes_;
  // Element i is one block's bytes in the planes before plane i; the last is a whole block's.
  std::vector<Bytes> bytes_before_plane_;
};

}  // namespace kvtier
