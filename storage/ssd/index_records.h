// What the SSD index holds and how it changes. The cache core speaks these types, without SQLite.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <variant>

#include "kvtier/namespace.h"
#include "storage/extent.h"

namespace kvtier {

// Both grow over time, so the index lists segments oldest first.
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
  ExtentList extents;  // Fewer pages than `size` needs mean that it is encoded.
  bool pinned = false;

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

// A record is inserted; a bare row is erased.
using IndexChange =
    std::variant<NamespaceRecord, SegmentRecord, SetParent, SetPin, NamespaceRow, SegmentRow>;

// Bytes of the data files that are copied as they are. Both lists have the same size.
struct SsdMove {
  ExtentList from;
  ExtentList to;
};

// Receives the index's records when a store is opened.
struct RecordFilters {
  std::function<void(const NamespaceRecord&)> offer_namespace;
  std::function<bool(const SegmentRecord&)> keep_segment;
};

// SQLite rebalances a page once it is less than a third full.
inline constexpr size_t kWorstFill = 3;

// Upper bounds on the index space that a record takes. Charging them keeps the index under its page
// limit.
Bytes IndexCost(const NamespaceRecord& record);
Bytes IndexCost(size_t key_bytes, size_t extent_count);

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
