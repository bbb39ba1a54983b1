// What the SSD index holds and how it changes. The cache core speaks these types, without SQLite.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <variant>

#include "base/usage.h"
#include "kvtier/namespace.h"
#include "storage/extent.h"

namespace kvtier {

// Row ids grow over time, so an index lists its segments in the order of writing. They fit in
// kRowBits bits.
inline constexpr int kRowBits = 48;
enum class NamespaceRow : int64_t {};
enum class SegmentRow : int64_t {};

// A generation's low half rises with the model's invalidations, and its high half with its clears.
// Workers see only the first, since a clear says nothing against their KV.
inline constexpr uint64_t kOneInvalidation = 1;
inline constexpr uint64_t kOneClear = uint64_t{1} << 32;
constexpr uint64_t InvalidationsIn(uint64_t generation) { return generation % kOneClear; }

struct NamespaceRecord {
  NamespaceRow row{};
  Digest digest{};
  uint64_t generation = 0;
  std::string model;
  Shape shape;
  std::optional<std::string> tenant;  // Unknown for format 1, until a worker opens the namespace.
  std::string fields;                 // See SummarizeFields. Likewise empty for formats 1 and 2.

  bool operator==(const NamespaceRecord&) const = default;
};

struct SegmentRecord {
  SegmentRow row{};
  NamespaceRow space{};
  std::string key;
  std::string parent;  // Empty while unknown.
  uint32_t slot = 0;   // Stands for a group and a shard.
  Bytes size;
  uint64_t checksum = 0;
  ExtentList extents;  // Fewer pages than `size` needs mean that the segment is encoded.
  bool pinned = false;
  Usage usage;
  std::string note;  // Opaque; empty for none.

  bool operator==(const SegmentRecord&) const = default;
};

struct SetParent {
  SegmentRow row;
  std::string parent;
};

struct SetPin {
  SegmentRow row;
  uint32_t slot;
  bool pinned;
};

struct SetExtents {
  SegmentRow row;
  ExtentList extents;
};

struct SetNote {
  SegmentRow row;
  std::string note;
};

struct SetUsage {
  SegmentRow row;
  Usage usage;
};

// What the policy has learned of the traffic, up to 32 KiB. It is not charged, and only an index
// whose rows may cost kLeastIndexForLearned has that much to spare.
struct SetLearned {
  std::string learned;
};
inline constexpr Bytes kLeastIndexForLearned = KiB(1900);

// A record is inserted or replaced; a bare row is erased.
using IndexChange = std::variant<NamespaceRecord, SegmentRecord, SetParent, SetPin, SetExtents,
                                 SetNote, SetUsage, SetLearned, NamespaceRow, SegmentRow>;

// Bytes of the data file that are copied as they are. Both lists have the same size.
struct SsdMove {
  ExtentList from;
  ExtentList to;
};

// Receives the index's records when a store is opened.
struct RecordFilters {
  std::function<void(const NamespaceRecord&)> offer_namespace;
  std::function<bool(const SegmentRecord&)> keep_segment;
  std::function<void(std::string_view)> offer_learned = [](std::string_view) {};
};

// SQLite rebalances a page once it is less than a third full.
inline constexpr size_t kWorstFill = 3;

// What a record is charged: about its size, times kWorstFill. New rows fill whole pages, so an
// index whose charges are within its budget stays under its page limit.
Bytes IndexCost(const NamespaceRecord& record);
Bytes IndexCost(size_t key_bytes, size_t extent_count);
// What a note adds to its segment's row.
Bytes NoteCost(size_t note_bytes);

// What a segment's checksum covers besides its bytes, so that another segment's bytes never pass.
struct SegmentIdentity {
  Digest space{};
  uint64_t generation = 0;
  std::string key;
  uint32_t slot = 0;
  Bytes size;

  bool operator==(const SegmentIdentity&) const = default;
};

}  // namespace kvtier
