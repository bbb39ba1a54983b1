#include "storage/ssd/index_rows.h"

#include "base/binary.h"
#include "base/limits.h"
#include "kvtier/keys.h"
#include "storage/ssd/checksum.h"

namespace kvtier {
namespace {

// Far beyond any real value, and low enough that counting on from it cannot overflow.
constexpr int64_t kLastRow = int64_t{1} << (kRowBits - 2);

template <typename Row>
bool IsPlausible(Row row) {
  return row > Row{0} && row < Row{kLastRow};
}

}  // namespace

std::string EncodeExtents(const ExtentList& extents) {
  std::string bytes;
  for (const Extent& extent : extents) {
    AppendBinary(bytes, extent.offset.count());
    AppendBinary(bytes, static_cast<uint32_t>(extent.size.count()));
  }
  return bytes;
}

std::optional<ExtentList> DecodeExtents(std::string_view bytes) {
  ExtentList extents;
  while (!bytes.empty()) {
    uint64_t offset = 0;
    uint32_t size = 0;
    if (!ConsumeBinary(bytes, offset) || !ConsumeBinary(bytes, size)) return std::nullopt;
    extents.push_back({Bytes(offset), Bytes(size)});
  }
  return extents;
}

std::string EncodeNamespace(const NamespaceRecord& record) {
  std::string bytes;
  AppendBinary(bytes, record.digest);
  AppendBinary(bytes, record.generation);
  AppendBinary(bytes, static_cast<uint32_t>(record.shape.tokens_per_segment.count()));
  AppendBinary(bytes, record.shape.tensor_parallel);
  AppendBinary(bytes, record.shape.pipeline_parallel);
  AppendBinary(bytes, static_cast<uint8_t>(record.shape.groups.size()));
  for (const Group& group : record.shape.groups) {
    AppendBinary(bytes, group.rule);
    AppendBinary(bytes, static_cast<uint8_t>(group.replicated));
    AppendBinary(bytes, group.window_segments);
  }
  return WithChecksum(bytes + record.model);
}

std::optional<NamespaceRecord> DecodeNamespace(NamespaceRow row, std::string_view bytes) {
  NamespaceRecord record{.row = row};
  Shape& shape = record.shape;
  uint32_t tokens = 0;
  uint8_t group_count = 0;
  if (!IsPlausible(row) || !StripChecksum(bytes) || !ConsumeBinary(bytes, record.digest) ||
      !ConsumeBinary(bytes, record.generation) || !ConsumeBinary(bytes, tokens) ||
      !ConsumeBinary(bytes, shape.tensor_parallel) ||
      !ConsumeBinary(bytes, shape.pipeline_parallel) || !ConsumeBinary(bytes, group_count)) {
    return std::nullopt;
  }
  shape.tokens_per_segment = Tokens(tokens);
  shape.groups.resize(group_count);
  for (Group& group : shape.groups) {
    uint8_t replicated = 0;
    if (!ConsumeBinary(bytes, group.rule) || !ConsumeBinary(bytes, replicated) ||
        !ConsumeBinary(bytes, group.window_segments)) {
      return std::nullopt;
    }
    group.replicated = replicated != 0;
  }
  record.model = bytes;
  if (!Validate(shape).ok()) return std::nullopt;
  return record;
}

bool IsWellFormed(const SegmentRecord& record) {
  return IsPlausible(record.row) && !record.key.empty() && record.key.size() <= kMaxKeyBytes &&
         (record.parent.empty() || record.parent.size() == record.key.size()) &&
         record.note.size() <= kMaxNoteBytes && record.size > Bytes(0) &&
         record.size <= kMaxSegmentBytes && !record.extents.empty() &&
         TotalSize(record.extents) <= Padded(record.size);
}

}  // namespace kvtier
