// A segment, and the places where its bytes can be.
#pragma once

#include <optional>
#include <variant>

#include "policy/types.h"
#include "storage/ssd/index_records.h"

namespace kvtier::daemon {

struct Node;

// One bit for each of the GPU tier's pools.
using GpuSet = uint16_t;

// Numbers the segments that are queued for the SSD, across all stores, in order of arrival.
enum class WriteTicket : uint64_t {};

// A copy that a store has written, and that its index lists or is about to.
struct SsdCopy {
  ExtentList extents;
  uint64_t checksum = 0;
  SegmentRow row : kRowBits = SegmentRow{0};
  StoreId store : 8 = 0;
  uint8_t failed_reads : 2 = 0;  // Since the last read that succeeded.
  bool unverified : 1 = false;   // Known only from its row, which may be damaged.
  bool has_note : 1 = false;     // The row holds the note of the segment's position.
};

// What has been decided about writing a segment that only RAM holds.
enum class WriteVerdict : uint8_t {
  kNone,
  kOnProbation,  // Not now. The policy is asked again before the segment leaves RAM.
  kDeclined,     // The SSD has refused or evicted the segment. Its next use asks again.
};

// The states of a segment. Each holds exactly the copies that exist in it, so there is no way to
// say, for example, that a segment is being written from RAM that it does not have.
//
//   Staged -> RamOnly <-> Queued <-> Writing -> RamAndSsd <-> SsdOnly <-> Reading -> RamAndSsd
//
// Evicting a copy leads from RamAndSsd to RamOnly or SsdOnly, and from either of those to Nowhere.

// The bytes are gone, but a lease or a transfer still refers to the segment.
struct Nowhere {};

// A publish is filling `ram`. Lookups miss until the worker confirms it.
struct Staged {
  ExtentList ram;
};

struct RamOnly {
  ExtentList ram;
  WriteVerdict verdict = WriteVerdict::kNone;
};

// Waits in the write queue of `store`.
struct Queued {
  ExtentList ram;
  WriteTicket ticket{};
  StoreId store = 0;
};

struct Writing {
  ExtentList ram;
  ExtentList destination;
  WriteTicket ticket{};
  StoreId store = 0;
};

struct RamAndSsd {
  ExtentList ram;
  SsdCopy ssd;
};

struct SsdOnly {
  SsdCopy ssd;
  // Acquire chose not to read this copy, so a worker is computing the segment again. That worker's
  // publish should bring it back to RAM instead of counting as a duplicate.
  bool being_recomputed = false;
};

// A read is filling `ram` from `ssd`.
struct Reading {
  ExtentList ram;
  SsdCopy ssd;
};

using Residency =
    std::variant<Nowhere, Staged, RamOnly, Queued, Writing, RamAndSsd, SsdOnly, Reading>;

// The KV of one run of tokens, for one group and shard. It lives while it has a copy, a lease or a
// lock. Anyone may read it; only Inventory can change it.
class Segment {
 public:
  template <typename... States>
  bool is() const {
    return (std::holds_alternative<States>(residency_) || ...);
  }
  // The segment must be in that state.
  template <typename State>
  const State& as() const {
    return std::get<State>(residency_);
  }

  // These three count only complete copies.
  bool in_ram() const { return is<RamOnly, Queued, Writing, RamAndSsd>(); }
  bool on_ssd() const { return is<RamAndSsd, SsdOnly, Reading>(); }
  bool stored() const { return !is<Nowhere, Staged>(); }
  bool on_gpu(size_t pool) const { return (gpus_ >> pool & 1) != 0; }

  // The RAM that the segment occupies, complete or not. Empty if it has none.
  const ExtentList& ram() const;
  // The segment must be on_ssd().
  const SsdCopy& ssd() const;
  // The store that has the segment, or is going to.
  std::optional<StoreId> store() const;
  GpuSet gpus() const { return gpus_; }

  Node& node() const { return *node_; }
  SegmentId id() const { return id_; }
  size_t slot() const { return slot_; }
  Bytes size() const { return Bytes(byte_count_); }
  // True for a window or a snapshot, which is of use without the segments before it.
  bool stands_alone() const { return stands_alone_; }
  UnixTime last_use() const { return UnixTime(last_use_); }

  // A lease keeps the segment in some tier. A lock keeps its RAM where it is, for a transfer or a
  // view. A pin is an operator's wish that the segment stay.
  uint32_t leases() const { return leases_; }
  bool locked() const { return locks_ > 0; }
  bool pinned() const { return pinned_; }
  bool in_use() const { return leases_ + locks_ + gpu_locks_ > 0 || is<Reading>(); }
  // The segment's only lease has been served, and has no further use for the RAM copy.
  bool delivered() const { return delivered_; }
  // A running load is going to read the segment from the SSD, and has not begun to.
  bool read_expected() const { return read_expected_; }

  [[gnu::always_inline]] void PrefetchState() const { __builtin_prefetch(&gpus_); }

 private:
  friend class Inventory;

  // Ordered so that a lookup reads one cache line, and nothing is lost to padding.
  Node* node_ = nullptr;
  [[no_unique_address]] Residency residency_;
  uint8_t pools_ : kPoolCount = 0;  // One bit for each of the policy's pools that it is in.
  bool stands_alone_ : 1 = false;
  bool pinned_ : 1 = false;
  GpuSet gpus_ = 0;
  SegmentId id_{};
  uint64_t slot_ : 16 = 0;
  uint64_t last_use_ : 45 = 0;
  bool use_unsaved_ : 1 = false;  // The index has an earlier last use.
  bool delivered_ : 1 = false;
  bool read_expected_ : 1 = false;
  uint32_t byte_count_ = 0;
  uint32_t leases_ = 0;
  uint32_t locks_ = 0;
  uint32_t gpu_locks_ = 0;  // On all of its GPU copies together.
};

inline const ExtentList& Segment::ram() const {
  static const ExtentList none;
  return std::visit(
      [](const auto& state) -> const ExtentList& {
        if constexpr (requires { state.ram; }) return state.ram;
        return none;
      },
      residency_);
}

inline const SsdCopy& Segment::ssd() const {
  if (is<SsdOnly>()) return as<SsdOnly>().ssd;
  return is<Reading>() ? as<Reading>().ssd : as<RamAndSsd>().ssd;
}

inline std::optional<StoreId> Segment::store() const {
  if (on_ssd()) return StoreId{ssd().store};
  if (is<Queued>()) return as<Queued>().store;
  return is<Writing>() ? std::optional(as<Writing>().store) : std::nullopt;
}

}  // namespace kvtier::daemon
