// The prefix tree. A node is a position in a prompt, and has one slot for each group and stored
// shard. Nodes are found by key; the links serve eviction, so a missing link never costs a hit.
#pragma once

#include <memory>
#include <string_view>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "absl/container/inlined_vector.h"
#include "absl/status/statusor.h"
#include "kvtier/keys.h"
#include "policy/costs.h"
#include "storage/ssd/index_records.h"

namespace kvtier::daemon {

struct Node;
class Namespace;

enum class RamState : uint8_t {
  kAbsent,
  kStaged,  // Being published, and invisible until confirmed.
  kReading,
  kPresent,
};

enum class SsdState : uint8_t { kAbsent, kQueued, kWriting, kPresent };

// One bit for each of the GPU tier's pools.
using GpuSet = uint16_t;

// Counts from any moment, and wraps around; only differences mean anything.
inline uint32_t WholeSeconds(Time time) {
  return std::chrono::floor<std::chrono::seconds>(time.time_since_epoch()).count();
}

// Lives while it has a copy, a lease or a lock. After changing it, call Inventory::Settle.
struct Segment {
  bool stored() const { return ram == RamState::kPresent || ssd == SsdState::kPresent; }
  Bytes size() const { return Bytes(byte_count); }

  Node* node = nullptr;
  ExtentList ram_extents;
  ExtentList ssd_extents;
  uint64_t checksum = 0;
  SegmentRow row{};  // Also its place in the queue for the SSD.
  SegmentId id{};
  uint32_t byte_count = 0;
  uint32_t leases = 0;     // Each keeps the segment in some tier.
  uint32_t locks = 0;      // Each keeps it where it is in RAM, for a transfer or a view.
  uint32_t gpu_locks = 0;  // On all of its GPU copies together.
  uint32_t last_use = 0;   // In WholeSeconds.
  uint16_t slot = 0;
  GpuSet gpus = 0;  // The pools that have a usable copy. Set by GpuSpace.
  RamState ram : 2 = RamState::kAbsent;
  SsdState ssd : 2 = SsdState::kAbsent;  // Set through Inventory::SetSsdState.
  uint8_t failed_reads : 2 = 0;          // In a row.
  uint8_t pools : kPoolCount = 0;        // One bit for each Pool that it is in.
  bool pooled_as_spare : 1 = false;
  bool free_of_chain : 1 = false;  // A window or snapshot, which may leave from anywhere.
  bool pinned : 1 = false;         // By an operator. Set through Inventory::SetPinned.
  bool counted : 1 = false;        // In Inventory::unique_bytes.
  bool demoting : 1 = false;       // RAM is waiting for its write, or soon will be.
  bool ssd_declined : 1 = false;   // The SSD has evicted or refused it since its last use.
  bool on_probation : 1 = false;   // The policy has put its write off.
  bool promised : 1 = false;       // A running load is going to read it from the SSD.
  bool delivered : 1 = false;      // Its only lease has no further use for its RAM copy.
  bool passed_over : 1 = false;  // Acquire declined to read it, so a worker is computing it again.
  bool unverified : 1 = false;   // Known only from its row in the index, which may be damaged.
};

// Lives while it has a segment or a dependant. Its key follows it in memory.
struct Node {
  std::string_view key() const { return {reinterpret_cast<const char*>(this + 1), key_size}; }
  Segment* at(size_t slot) const { return slot < slots.size() ? slots[slot] : nullptr; }
  Segment* StoredAt(size_t slot) const {
    Segment* segment = at(slot);
    return segment != nullptr && segment->stored() ? segment : nullptr;
  }

  Namespace* space = nullptr;
  Node* parent = nullptr;  // Null for a root, provisional or not.
  absl::InlinedVector<Segment*, 2> slots;
  uint32_t dependants = 0;    // Children, and holds whose chain ends here.
  uint32_t ssd_branches = 0;  // Children with a segment on, or bound for, the SSD at or below them.
  uint16_t segments = 0;
  uint16_t ssd_segments = 0;
  uint8_t key_size = 0;
  bool link_unverified = false;  // `parent` comes from the index, and no worker has confirmed it.
};

// Owns the nodes of one namespace.
class Namespace {
 public:
  Namespace(NamespaceRecord description, Costs& costs);
  ~Namespace() { costs_.CloseSpace(id_); }
  Namespace(const Namespace&) = delete;
  Namespace& operator=(const Namespace&) = delete;

  SpaceId id() const { return id_; }

  const Shape& shape() const { return record.shape; }
  size_t slot_count() const { return group_of_slot_.size(); }
  // A group's slots are those from its first up to the next group's first.
  size_t FirstSlot(size_t group) const { return first_slot_[group]; }
  size_t SlotOf(size_t group, uint32_t shard) const;
  uint32_t GroupOf(size_t slot) const { return group_of_slot_[slot]; }
  HitRule RuleOf(size_t slot) const { return shape().groups[GroupOf(slot)].rule; }

  Node* Find(std::string_view key) const;
  // One for each key; null where there is no node.
  std::vector<Node*> Find(KeySpan keys) const;
  Node& Insert(std::string_view key);
  void Erase(Node& node);
  bool empty() const { return nodes_.empty(); }
  std::vector<Segment*> Segments() const;

  NamespaceRecord record;
  uint64_t indexed_segments = 0;  // The record is in the index while there are any.
  uint32_t openers = 0;
  uint64_t closed_at = 0;    // Orders the namespaces by when a worker last had them open.
  bool outdated = false;     // Its generation has been raised, so no lookup reaches it.
  bool invalidated = false;  // Nor do its leases serve.

 private:
  struct Destroy {
    void operator()(Node* node) const;
  };
  using OwnedNode = std::unique_ptr<Node, Destroy>;

  struct ByKey {
    using is_transparent = void;
    static std::string_view KeyOf(std::string_view key) { return key; }
    static std::string_view KeyOf(const OwnedNode& node) { return node->key(); }
    size_t operator()(const auto& a) const { return HashOfKey(0, KeyOf(a)); }
    bool operator()(const auto& a, const auto& b) const { return KeyOf(a) == KeyOf(b); }
  };

  Costs& costs_;
  SpaceId id_{};
  std::vector<uint16_t> first_slot_;
  std::vector<uint8_t> group_of_slot_;
  absl::flat_hash_set<OwnedNode, ByKey, ByKey> nodes_;
};

SegmentIdentity IdentityOf(const Segment& segment);

inline SegmentFacts FactsOf(const Segment& segment) {
  return {segment.id, segment.node->space->id(), segment.node->key(), Padded(segment.size()),
          segment.free_of_chain};
}

const Node& RootOf(const Node& node);

// Fails if making each key the parent of the next would give a node a second parent or close a
// cycle. `nodes` is what Namespace::Find gave for `keys`.
absl::Status CheckLinks(KeySpan keys, const std::vector<Node*>& nodes);

}  // namespace kvtier::daemon
