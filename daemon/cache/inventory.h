#pragma once

#include <deque>
#include <functional>
#include <vector>

#include "daemon/cache/tree.h"
#include "policy/policy.h"

namespace kvtier::daemon {

// The only writer of segments and of the tree's links. Each call makes one change and then updates
// all that follows from it: the totals, the GPU copies, and the policy's pools. It also frees the
// segments and nodes that nothing needs any more, so any call may end the life of its argument.
//
// The pools hold the copies that may be evicted, by these rules:
//  - Nothing leaves RAM under a lock. A leased segment keeps a copy, and a pinned segment keeps the
//    copy in its slowest tier.
//  - A full-attention segment loses its last copy only at the tip of its chain. It loses its SSD
//    copy only when no descendant is on the SSD or queued for it.
//  - Any other copy may leave from anywhere. A GPU copy is never the last: it goes when that does.
class Inventory {
 public:
  struct StoreTotals {
    uint64_t segments = 0;
    Bytes pinned;
  };

  struct Observers {
    // Told of each change to a segment that has, or just had, a GPU copy.
    std::function<void(const Segment&)> on_gpu_change;
    // Told when a position's parent or note, or the tiers that hold it, have changed.
    std::function<void(const Node&)> on_position_change;
  };

  Inventory(Policy& policy, CoreContext& context, Observers observers)
      : policy_(policy),
        context_(context),
        observers_(std::move(observers)),
        stores_(context.config.stores.size()) {}

  // For a namespace from an index that did not record its tenant. No worker may have opened it yet.
  void SetTenant(Namespace& space, const std::string& name);

  // A new node must get a segment or a dependant at once, or it is never freed.
  Node& AddNode(Namespace& space, std::string_view key);
  // `child` must have no parent, and must not be above `parent`.
  void Link(Node& child, Node& parent);
  void Unlink(Node& child);
  // The node must have no note yet.
  void SetNote(const Node& node, Note note);
  void AddDependant(Node& node);
  void RemoveDependant(Node& node);

  // Returns the segment in that slot, which must be empty or Nowhere. Move it at once.
  Segment& Create(Node& node, size_t slot, Bytes size);
  // Changes where the segment lives. Allocating and freeing the extents is up to the caller.
  void Move(Segment& segment, Residency to);
  void SetGpuCopy(Segment& segment, size_t pool, bool present);

  void AddLease(Segment& segment);
  void RemoveLease(Segment& segment);
  // `tier` is kRam or kGpu.
  void Lock(Segment& segment, Tier tier = Tier::kRam);
  void Unlock(Segment& segment, Tier tier = Tier::kRam);
  void SetPinned(Segment& segment, bool pinned);
  void SetDelivered(Segment& segment, bool delivered);
  static void SetReadExpected(Segment& segment, bool expected) {
    segment.read_expected_ = expected;
  }

  void NoteUse(Segment& segment, UnixTime time);
  // The segments whose row has an earlier last use, and some that have gone since. One is listed
  // again only after MarkUseSaved.
  std::vector<SegmentId> TakeUnsavedUses() { return std::exchange(unsaved_uses_, {}); }
  static void MarkUseSaved(Segment& segment) { segment.use_unsaved_ = false; }

  // The segment must be on the SSD.
  static void MarkNoteSaved(Segment& segment);

  // Ids are below id_count(). Find gives null for one that is not in use.
  Segment& operator[](SegmentId id) { return segments_[Index(id)]; }
  Segment* Find(size_t id) { return segments_[id].node_ == nullptr ? nullptr : &segments_[id]; }
  size_t id_count() const { return segments_.size(); }
  // The policy's choice in a pool that ranks all tenants together. See victims.h for the others.
  Segment* Victim(Pool pool);
  Policy& policy() const { return policy_; }

  Bytes unique_bytes() const { return unique_bytes_; }
  Bytes pinned_bytes() const { return pinned_bytes_; }
  Bytes probation_bytes() const { return probation_bytes_; }
  const StoreTotals& totals(StoreId store) const { return stores_[store]; }
  // The nodes or the segments, whichever are more, without `uncounted_nodes` of the former. A note
  // counts as the entries that would take as much memory.
  size_t entries(size_t uncounted_nodes = 0) const {
    return std::max(nodes_ - uncounted_nodes, segments_.size() - free_ids_.size()) + note_entries_;
  }

 private:
  // Adds the segment to every total that its state counts in, or takes it out.
  void Count(const Segment& segment, bool add);
  // `before` is the segment's GpuSet before the change.
  void Settle(Segment& segment, GpuSet before);
  void UpdatePools(Segment& segment);
  void SetPools(Segment& segment, unsigned pools);
  void UpdatePools(Node& node);
  void ChangeSsdBranches(Node* node, bool added);
  void Prune(Node* node);
  void ChargeTree(Namespace& space, int64_t entries);

  Policy& policy_;
  CoreContext& context_;
  const Observers observers_;
  std::deque<Segment> segments_;  // By id.
  std::vector<SegmentId> free_ids_;
  std::vector<SegmentId> unsaved_uses_;
  std::vector<StoreTotals> stores_;
  size_t nodes_ = 0;
  size_t note_entries_ = 0;
  Bytes unique_bytes_;
  Bytes probation_bytes_;
  Bytes pinned_bytes_;
};

}  // namespace kvtier::daemon
