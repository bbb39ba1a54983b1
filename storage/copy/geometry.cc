#include "storage/copy/geometry.h"

#include "base/errors.h"
#include "base/limits.h"
#include "base/size_text.h"

namespace kvtier {
namespace {

// Products of two 64-bit fields fit, so bounds checks cannot wrap.
using Wide = unsigned __int128;

absl::Status CheckBuffer(uint32_t buffer, const std::vector<Bytes>& sizes) {
  if (buffer < sizes.size()) return absl::OkStatus();
  return Invalid("buffer is {}, but the region has {} buffers", buffer, sizes.size());
}

// Returns the plane's bytes in one block.
absl::StatusOr<Bytes> CheckPlane(const Plane& plane, uint32_t block_count,
                                 const std::vector<Bytes>& buffer_sizes) {
  KVTIER_RETURN_IF_ERROR(CheckBuffer(plane.buffer, buffer_sizes));
  if (plane.repeats.size() > kMaxRepeats) {
    return Invalid("repeats has {} entries; the limit is {}", plane.repeats.size(), kMaxRepeats);
  }
  if (block_count > 1 && plane.block_stride < plane.run) {
    return Invalid("block_stride_bytes {} is less than run_bytes {}, so blocks overlap",
                   plane.block_stride.count(), plane.run.count());
  }
  Wide bytes = plane.run.count();
  Wide end = Wide{plane.offset.count()} + Wide{plane.block_stride.count()} * (block_count - 1) +
             plane.run.count();
  for (const Stride& repeat : plane.repeats) {
    if (repeat.count > 1 && repeat.stride < plane.run) {
      return Invalid("a repeat's stride_bytes {} is less than run_bytes {}, so runs overlap",
                     repeat.stride.count(), plane.run.count());
    }
    bytes *= repeat.count;
    if (bytes == 0 || bytes > kMaxSegmentBytes.count()) break;
    end += Wide{repeat.stride.count()} * (repeat.count - 1);
  }
  if (bytes == 0) return Invalid("run_bytes or a repeat's count is 0, so the plane is empty");
  if (bytes > kMaxSegmentBytes.count()) {
    return Invalid("one block is larger than the largest segment, {}",
                   FormatSize(kMaxSegmentBytes));
  }
  const Bytes size = buffer_sizes[plane.buffer];
  if (end > size.count()) {
    return Error(Code::kOutOfRange, "block {} ends at byte {}, outside buffer {} of {} bytes",
                 block_count - 1, end, plane.buffer, size.count());
  }
  return Bytes(static_cast<uint64_t>(bytes));
}

void FoldContiguousRepeats(Plane& plane) {
  std::erase_if(plane.repeats, [](const Stride& repeat) { return repeat.count == 1; });
  while (!plane.repeats.empty() && plane.repeats.back().stride == plane.run) {
    plane.run = plane.run * plane.repeats.back().count;
    plane.repeats.pop_back();
  }
}

// `run` counts through the repeats, the last fastest, and then through `blocks`.
Bytes RunOffset(const Plane& plane, const std::vector<uint32_t>& blocks, uint64_t run) {
  Bytes offset = plane.offset;
  for (auto repeat = plane.repeats.rbegin(); repeat != plane.repeats.rend(); ++repeat) {
    offset += repeat->stride * (run % repeat->count);
    run /= repeat->count;
  }
  return offset + plane.block_stride * blocks[run];
}

void ForEachRange(const std::vector<Range>& ranges, Extent part,
                  absl::FunctionRef<void(const Range&)> visit) {
  Bytes start;
  for (const Range& range : ranges) {
    const Bytes from = std::max(start, part.offset);
    const Bytes to = std::min(start + range.size, part.end());
    if (from < to) visit({range.buffer, range.offset + (from - start), to - from});
    start += range.size;
    if (start >= part.end()) return;
  }
}

}  // namespace

absl::StatusOr<Geometry> Geometry::Create(Layout layout, std::vector<Bytes> buffer_sizes) {
  if (layout.planes.size() > kMaxPlanes) {
    return Invalid("layout.planes has {} entries; the limit is {}", layout.planes.size(),
                   kMaxPlanes);
  }
  if (layout.planes.empty() != (layout.block_count == 0)) {
    return Invalid("layout.block_count is {} with {} planes; give both or neither",
                   layout.block_count, layout.planes.size());
  }
  Geometry geometry;
  geometry.bytes_before_plane_.emplace_back();
  for (size_t i = 0; i < layout.planes.size(); ++i) {
    const absl::StatusOr<Bytes> bytes =
        CheckPlane(layout.planes[i], layout.block_count, buffer_sizes);
    if (!bytes.ok()) return Within(fmt::format("layout.planes[{}]", i), bytes.status());
    geometry.bytes_before_plane_.push_back(geometry.bytes_before_plane_.back() + *bytes);
    FoldContiguousRepeats(layout.planes[i]);
  }
  geometry.layout_ = std::move(layout);
  geometry.buffer_sizes_ = std::move(buffer_sizes);
  return geometry;
}

std::optional<Bytes> Geometry::MeanPiece() const {
  uint64_t pieces = 0;
  for (size_t i = 0; i < plane_count(); ++i)
    pieces += (bytes_before_plane_[i + 1] - bytes_before_plane_[i]) / layout_.planes[i].run;
  return pieces == 0 ? std::nullopt : std::optional(bytes_before_plane_.back() / pieces);
}

absl::StatusOr<Bytes> Geometry::Measure(const Footprint& footprint) const {
  if (!footprint.blocks.empty() && !footprint.ranges.empty()) {
    return Invalid("both blocks and ranges are given; use one of them");
  }
  for (const uint32_t block : footprint.blocks) {
    if (block >= layout_.block_count) {
      return Error(Code::kOutOfRange, "blocks names block {}, outside the region's {} blocks",
                   block, layout_.block_count);
    }
  }
  Wide total = Wide{bytes_before_plane_.back().count()} * footprint.blocks.size();
  for (size_t i = 0; i < footprint.ranges.size(); ++i) {
    const Range& range = footprint.ranges[i];
    if (const absl::Status known = CheckBuffer(range.buffer, buffer_sizes_); !known.ok()) {
      return Within(fmt::format("ranges[{}]", i), known);
    }
    const Bytes size = buffer_sizes_[range.buffer];
    if (range.offset > size || range.size > size - range.offset) {
      return Error(Code::kOutOfRange,
                   "ranges[{}]: {} bytes at offset {} lie outside buffer {} of {} bytes", i,
                   range.size.count(), range.offset.count(), range.buffer, size.count());
    }
    total += range.size.count();
  }
  if (total == 0)
    return Invalid("the payload is empty; give blocks or ranges with at least one byte");
  if (total > kMaxSegmentBytes.count()) {
    return Invalid("the segment has {} bytes; the limit is {}", total,
                   FormatSize(kMaxSegmentBytes));
  }
  return Bytes(static_cast<uint64_t>(total));
}

void Geometry::ForEachBlockRun(const std::vector<uint32_t>& blocks, Extent part,
                               RunVisitor visit) const {
  const auto after = std::upper_bound(bytes_before_plane_.begin(), bytes_before_plane_.end(),
                                      part.offset / blocks.size());
  Bytes at = part.offset;
  for (size_t index = after - bytes_before_plane_.begin() - 1; at < part.end(); ++index) {
    const Plane& plane = layout_.planes[index];
    const Bytes into_plane = at - bytes_before_plane_[index] * blocks.size();
    const Bytes end = std::min(part.end(), bytes_before_plane_[index + 1] * blocks.size());
    Bytes skip = into_plane % plane.run;
    for (uint64_t run = into_plane / plane.run; at < end; ++run) {
      const Bytes size = std::min(plane.run - skip, end - at);
      visit({plane.buffer, RunOffset(plane, blocks, run) + skip, size});
      at += size;
      skip = {};
    }
  }
}

void Geometry::ForEachCopy(const Footprint& footprint, const ExtentList& extents, Extent part,
                           absl::FunctionRef<void(const Range&, Bytes)> visit) const {
  ExtentCursor in_tier(extents, part.offset);
  Range merged;
  const auto flush = [&] {
    in_tier.Consume(merged.size, [&](Extent piece) {
      visit({merged.buffer, merged.offset, piece.size}, piece.offset);
      merged.offset += piece.size;
    });
  };
  const auto merge = [&](const Range& run) {
    if (run.buffer == merged.buffer && run.offset == merged.offset + merged.size) {
      merged.size += run.size;
    } else {
      flush();
      merged = run;
    }
  };
  if (footprint.blocks.empty()) {
    ForEachRange(footprint.ranges, part, merge);
  } else {
    ForEachBlockRun(footprint.blocks, part, merge);
  }
  flush();
}

}  // namespace kvtier
