#pragma once

#include <deque>
#include <vector>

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

  // The rest is for SsdSizer and SsdAttachment.
  //
  // After the size is lowered, the data files have more addresses than it allows. That many free
  // addresses are then "retired": taken out of use, so that their disk space can go back. Until
  // then, the surplus is the "excess". A larger size brings retired addresses back.
  void BeginResize();
  void EndResize() { resizing_ = false; }
  bool resizing() const { return resizing_; }
  // Whether segments must be evicted before the excess can be retired.
  bool IsOverfull() const { return !WillHave({}, {}); }
  Bytes excess() const;
  // Retires what it can, and returns all retired addresses. Where holes cannot be punched, those
  // are only the ones beyond the size, since only a file's end can go back.
  ExtentList RetireExcess();
  // No address below this one is retired.
  Bytes solid_below() const;
  // Keeps all free space from being allocated until it is returned.
  ExtentList BorrowFreeSpace();
  void Return(const ExtentList& borrowed);

  // Where holes cannot be punched: finds lower places for a batch of the segments that lie beyond
  // the size. The search goes on from the segment id `next`. Call RetireExcess first.
  std::vector<SsdMove> BeginMoves(size_t& next);
  // Lists the segments at their new places or, if they were not `copied`, drops them.
  void EndMoves(bool copied);

  // The store's files reach up to `addresses`.
  void BeginRecovery(Bytes addresses, bool can_punch);
  // Takes the space of a row that the index holds; false if it does not fit or overlaps another.
  [[nodiscard]] bool Recover(const SegmentRecord& record, Namespace& space);
  // Orders no more changes until BeginRecovery.
  void StopChanges() { orders_changes_ = false; }
  // Removes a segment's SSD copy but leaves its row and its space alone. May free the segment.
  void Forget(Segment& segment);
  // Once all copies are forgotten: frees all space, and numbers the changes anew.
  void Reset();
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

  struct Move {
    SegmentId segment;
    SegmentRow row;
    SsdMove extents;
  };

  void Relocate(Segment& segment, const SsdMove& move);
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
  bool can_punch_ = true;
  bool orders_changes_ = true;
  std::vector<Move> moves_;
  std::deque<Erasure> erasures_;
  Bytes erasing_data_;
  Bytes erasing_index_;
  int64_t last_row_ = 0;
  uint64_t changes_ = 0;
  uint64_t hurried_ = 0;
  uint64_t committed_ = 0;
};

}  // namespace kvtier::daemon
