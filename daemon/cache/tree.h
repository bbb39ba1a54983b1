// The prefix tree. A node is a position in a prompt, and has one slot for each group and stored
// shard. Nodes are found by key; the links serve eviction, so a missing link never costs a hit.
#pragma once

#include <memory>
#include <string_view>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/container/inlined_vector.h"
#include "absl/status/statusor.h"
#include "daemon/cache/orders.h"
#include "daemon/cache/segment.h"
#include "daemon/cache/watch.h"
#include "kvtier/keys.h"

namespace kvtier::daemon {

class Namespace;

// A position in a prompt. It lives while it has a segment or a dependant, and only Inventory
// changes its links and counts. Its key follows it in memory.
struct Node {
  std::string_view key() const { return {reinterpret_cast<const char*>(this + 1), key_size}; }
  Segment* at(size_t slot) const { return slot < slots.size() ? slots[slot] : nullptr; }
  Segment* StoredAt(size_t slot) const {
    Segment* segment = at(slot);
    return segment != nullptr && segment->stored() ? segment : nullptr;
  }
  // Whether a segment here or further down is on the SSD or queued for it.
  bool reaches_ssd() const { return ssd_segments > 0 || ssd_branches > 0; }

  Namespace* space = nullptr;
  Node* parent = nullptr;  // Null for a root, and while no worker has named the parent.
  absl::InlinedVector<Segment*, 2> slots;
  uint32_t dependants = 0;    // Children, and holds whose chain ends here.
  uint32_t ssd_branches = 0;  // The children that reach the SSD.
  uint16_t segments = 0;
  uint16_t ssd_segments = 0;
  uint8_t key_size = 0;
  bool link_unverified = false;  // `parent` comes from the index, and no worker has confirmed it.
};

// Owns the nodes of one namespace.
class Namespace {
 public:
  Namespace(NamespaceRecord description, CoreContext& context);
  ~Namespace();
  Namespace(const Namespace&) = delete;
  Namespace& operator=(const Namespace&) = delete;

  SpaceId id() const { return id_; }
  // The default tenant while the record names none.
  Tenant& tenant() const { return *tenant_; }
  // For Inventory, which moves what the tenants are charged.
  void SetTenant(const std::string& name);
  // Call it when the tenant has become, or is no longer, a configured one.
  void ChooseSeries();
  // Applies `change` to the namespace's own totals, and to those of its series in the metrics.
  void Count(const auto& change) const {
    change(totals_);
    change(*series_);
  }
  const Series& totals() const { return totals_; }

  const Shape& shape() const { return record.shape; }
  size_t slot_count() const { return group_of_slot_.size(); }
  // A group's slots are those from its first up to the next group's first.
  size_t FirstSlot(size_t group) const { return first_slot_[group]; }
  size_t SlotOf(size_t group, uint32_t shard) const;
  uint32_t GroupOf(size_t slot) const { return group_of_slot_[slot]; }
  // No position is stored without this slot, so its segment stands for the position.
  size_t first_needed_slot() const { return first_needed_slot_; }
  HitRule RuleOf(size_t slot) const { return shape().groups[GroupOf(slot)].rule; }

  Node* Find(std::string_view key) const;
  // One for each key; null where there is no node.
  std::vector<Node*> Find(KeySpan keys) const;
  Node& Insert(std::string_view key);
  void Erase(Node& node);
  bool empty() const { return nodes_.empty(); }
  std::vector<Segment*> Segments() const;
  // What a position takes on average, in all slots. Zero while none is stored.
  Bytes MeanPositionSize() const;
  // Null if the position has none.
  Note NoteOf(const Node& node) const;
  void SetNote(const Node& node, Note note) { notes_[&node] = std::move(note); }

  NamespaceRecord record;
  std::optional<UnixTime> last_use;
  std::vector<std::string> differing_fields;  // Of the latest miss that another namespace had.
  uint64_t tree_entries = 0;                  // What its tenant is charged for its nodes and notes.
  Bytes stored_bytes;                         // As allocated, counting each segment once.
  uint64_t stored_positions = 0;              // Segments in first_needed_slot().
  uint32_t openers = 0;
  uint64_t closed_at = 0;    // Orders the namespaces by when a worker last had them open.
  bool outdated = false;     // Its generation has been raised, so no lookup reaches it.
  bool invalidated = false;  // It is outdated, and its leases no longer serve either.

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

  CoreContext& context_;
  SpaceId id_{};
  Tenant* tenant_;
  mutable Series totals_;
  Series* series_ = nullptr;
  size_t first_needed_slot_ = 0;
  std::vector<uint16_t> first_slot_;
  std::vector<uint8_t> group_of_slot_;
  absl::flat_hash_set<OwnedNode, ByKey, ByKey> nodes_;
  absl::flat_hash_map<const Node*, Note> notes_;
};

inline Tenant& TenantOf(const Segment& segment) { return segment.node().space->tenant(); }

SegmentIdentity IdentityOf(const Segment& segment);

inline SegmentFacts FactsOf(const Segment& segment) {
  return {segment.id(), segment.node().space->id(), segment.node().key(), Padded(segment.size()),
          segment.stands_alone()};
}

const Node& RootOf(const Node& node);

// Fails if making each key the parent of the next would give a node a second parent or close a
// cycle. `nodes` is what Namespace::Find gave for `keys`.
absl::Status CheckLinks(KeySpan keys, const std::vector<Node*>& nodes);

}  // namespace kvtier::daemon
