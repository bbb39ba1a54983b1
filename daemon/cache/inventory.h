#pragma once

#include <deque>
#include <functional>
#include <vector>

#include "daemon/cache/counters.h"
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

  // `on_gpu_change` is told of each change to a segment that has, or just had, a GPU copy.
  Inventory(Policy& policy, CacheCounters& counters, size_t stores,
            std::function<void(const Segment&)> on_gpu_change)
      : policy_(policy),
        counters_(counters),
        on_gpu_change_(std::move(on_gpu_change)),
        stores_(stores) {}

  // A new node must get a segment or a dependant at once, or it is never freed.
  Node& AddNode(Namespace& space, std::string_view key);
  // `child` must have no parent, and must not be above `parent`.
  void Link(Node& child, Node& parent);
  void Unlink(Node& child);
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

  // Ids are below id_count(). Find gives null for one that is not in use.
  Segment& operator[](SegmentId id) { return segments_[Index(id)]; }
  Segment* Find(size_t id) { return segments_[id].node_ == nullptr ? nullptr : &segments_[id]; }
  size_t id_count() const { return segments_.size(); }
  // The policy's choice. `store` narrows Pool::kSsd to one store.
  Segment* Victim(Pool pool, std::optional<StoreId> store = std::nullopt);
  Policy& policy() const { return policy_; }

  Bytes unique_bytes() const { return unique_bytes_; }
  Bytes pinned_bytes() const { return pinned_bytes_; }
  Bytes probation_bytes() const { return probation_bytes_; }
  const StoreTotals& totals(StoreId store) const { return stores_[store]; }
  // The nodes or the segments, whichever are more, without `uncounted_nodes` of the former.
  size_t entries(size_t uncounted_nodes = 0) const {
    return std::max(nodes_ - uncounted_nodes, segments_.size() - free_ids_.size());
  }

 private:
  // Adds the segment to every total that its state counts in, or takes it out.
  void Count(const Segment& segment, bool add);
  // `before` is the segment's GpuSet before the change.
  void Settle(Segment& segment, GpuSet before);
  void UpdatePools(Segment& segment);
  void UpdatePools(Node& node);
  void ChangeSsdBranches(Node* node, bool added);
  void Prune(Node* node);

  Policy& policy_;
  CacheCounters& counters_;
  const std::function<void(const Segment&)> on_gpu_change_;
  std::deque<Segment> segments_;  // By id.
  std::vector<SegmentId> free_ids_;
  std::vector<SegmentId> unsaved_uses_;
  std::vector<StoreTotals> stores_;
  size_t nodes_ = 0;
  Bytes unique_bytes_;
  Bytes probation_bytes_;
  Bytes pinned_bytes_;
};

}  // namespace kvtier::daemon
