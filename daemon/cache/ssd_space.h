#pragma once

#include <deque>

#include "daemon/cache/inventory.h"
#include "daemon/cache/orders.h"
#include "storage/extent_allocator.h"

namespace kvtier::daemon {

// Accounts for the SSD's data and index space, and orders the changes to the index. A segment's
// space is reused only once the erasure of its row is committed, so a row never lists another
// segment's bytes.
class SsdSpace {
 public:
  SsdSpace(CoreContext& context, Inventory& inventory);

  // Gives the segment its `ssd_extents`, if there is room right now.
  [[nodiscard]] bool Allocate(Segment& segment);
  // Takes them back after a failed write.
  void Deallocate(Segment& segment);
  // Takes back their end, which no row has listed.
  void Trim(Segment& segment, Bytes unused);
  // Lists a segment that has been written.
  void List(Segment& segment);
  // Records the parent that a provisional root has been given.
  void NoteParent(const Node& node);

  void NotePin(const Segment& segment);

  // Removes a segment's SSD copy. May free the segment.
  void Drop(Segment& segment, Tally why);
  bool EvictOne(Tally why);
  // Evicts, as far as possible, until this much is free once all erasures are committed.
  void EvictFor(Bytes data, Bytes index, Tally why);
  // Restores the headroom, in batches.
  void EvictAhead();
  // Whether this much more fits without evicting, now or ahead of need.
  bool HasSpare(Bytes data, uint64_t rows) const;

  void HurryCommit();
  void Committed(uint64_t changes);

  // For SsdSizer. Addresses beyond the configured size are `excess` until that many free ones have
  // been retired, which takes them out of use. BeginResize brings retired ones back if the size has
  // grown.
  void Extend(Bytes addresses) { allocator_.Extend(addresses); }
  void BeginResize();
  void EndResize() { resizing_ = false; }
  bool resizing() const { return resizing_; }
  bool IsOverfull() const { return !WillHave({}, {}); }
  Bytes excess() const;
  // Gives all that are retired now.
  ExtentList RetireExcess();
  Bytes solid_below() const;
  ExtentList BorrowFreeSpace();
  void Return(const ExtentList& borrowed);

  // Takes the space of a row found at start-up; false if it does not fit or overlaps another.
  [[nodiscard]] bool Recover(const SegmentRecord& record, Namespace& space);
  SegmentRow NextRow() { return SegmentRow{++last_row_}; }

  bool awaits_commit() const { return !erasures_.empty(); }
  uint64_t changes() const { return changes_; }
  uint64_t committed() const { return committed_; }
  Bytes erasing() const { return erasing_data_; }
  Bytes live_rows() const { return (index_used_ - erasing_index_) / kWorstFill; }
  Bytes used() const {
    return allocator_.used() - erasing_data_ - retired_bytes_ - borrowed_bytes_;
  }

 private:
  struct Erasure {
    uint64_t change;
    ExtentList extents;
    Bytes index_cost;
  };

  void LeaveNamespace(Namespace& space);
  void Order(IndexChange change);
  void Erase(IndexChange row, ExtentList extents, Bytes index_cost);
  Bytes IndexHeadroom() const;
  bool WillHave(Bytes data, Bytes index) const;

  CoreContext& context_;
  Inventory& inventory_;
  ExtentAllocator allocator_;
  Bytes index_used_;
  ExtentList retired_;  // Highest first.
  Bytes retired_bytes_;
  Bytes borrowed_bytes_;
  bool resizing_ = false;
  std::deque<Erasure> erasures_;
  Bytes erasing_data_;
  Bytes erasing_index_;
  int64_t last_row_ = 0;
  uint64_t changes_ = 0;
  uint64_t hurried_ = 0;
  uint64_t committed_ = 0;
};

}  // namespace kvtier::daemon
