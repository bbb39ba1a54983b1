#pragma once

#include <deque>
#include <functional>
#include <vector>

#include "daemon/cache/tree.h"
#include "policy/policy.h"

namespace kvtier::daemon {

// Creates and destroys segments and nodes, and keeps the policy's pools equal to what may leave:
//  - Nothing leaves RAM under a lock, no leased segment loses its last copy, and no pinned one
//    its slowest.
//  - A full-attention segment loses its last copy only at the tip of its chain, and its SSD copy
//    only when nothing below it is on the SSD or bound for it.
//  - Any other copy may leave from anywhere. A GPU copy is never the last: it goes when that does.
class Inventory {
 public:
  // `settle_gpu_copies` is Settle's part for a segment that has any.
  Inventory(Policy& policy, std::function<void(Segment&)> settle_gpu_copies)
      : policy_(policy), settle_gpu_copies_(std::move(settle_gpu_copies)) {}

  // A new node must get a segment or a dependant at once, or it is never freed.
  Node& AddNode(Namespace& space, std::string_view key);
  // `child` must have no parent, and must not be above `parent`.
  void Link(Node& child, Node& parent);
  // May free the old parent and its ancestors.
  void Unlink(Node& child);
  void AddDependant(Node& node);
  // May free the node and its ancestors.
  void RemoveDependant(Node& node);

  // The segment in that slot, without any copy if it is new.
  Segment& SegmentAt(Node& node, size_t slot);
  void SetSsdState(Segment& segment, SsdState state);
  void SetPinned(Segment& segment, bool pinned);
  // Brings the pools up to date. Frees the segment, and then its nodes, if nothing needs it.
  void Settle(Segment& segment);

  // The segment of an id that is not in use has no node.
  Segment& operator[](SegmentId id);
  size_t id_count() const { return segments_.size(); }
  Segment* Victim(Pool pool);
  Policy& policy() { return policy_; }

  Bytes unique_bytes() const { return unique_bytes_; }
  Bytes pinned_bytes() const { return pinned_bytes_; }
  Bytes probation_bytes() const { return probation_bytes_; }
  size_t entries() const { return std::max(nodes_, segments_.size() - free_ids_.size()); }

 private:
  void UpdatePools(Segment& segment);
  void UpdatePools(Node& node);
  void ChangeSsdBranches(Node* node, bool added);
  void Prune(Node* node);

  Policy& policy_;
  std::function<void(Segment&)> settle_gpu_copies_;
  std::deque<Segment> segments_;  // By id.
  std::vector<SegmentId> free_ids_;
  size_t nodes_ = 0;
  Bytes unique_bytes_;
  Bytes probation_bytes_;
  Bytes pinned_bytes_;
};

}  // namespace kvtier::daemon
