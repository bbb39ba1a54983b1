#pragma once

#include <deque>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "daemon/cache/inventory.h"
#include "daemon/cache/orders.h"
#include "storage/extent_allocator.h"

namespace kvtier::daemon {

// Knows which parts of one store's data file are in use, and orders the changes to the store's
// index, which has one row for each stored segment. A segment's space is reused only once the
// erasure of its row is committed, so a row never points at another segment's bytes, even after a
// crash.
class StoreSpace {
 public:
  StoreSpace(CoreContext& context, Inventory& inventory, StoreId store);

  // Finds room for a segment and its row, if there is room without evicting.
  std::optional<SsdCopy> Allocate(const Segment& segment);
  // Takes that room back when the segment is not written after all.
  void Deallocate(const Segment& segment, const SsdCopy& copy);
  // Adds the row of a segment that has been written. The last `unused` bytes of `copy` go back.
  void List(Segment& segment, SsdCopy copy, Bytes unused);
  // Orders an update that leaves what the rows cost as it is.
  void Update(IndexChange change);
  // Adds the position's note to the row of a segment on this store, if the row lacks it and the
  // index has room.
  void SaveNote(Segment& segment);
  // Writes the namespace's row again, if it was written before its tenant or fields were known.
  void CompleteRow(const Namespace& space);
  void CompleteRows();
  bool HoldsOutdated() const;

  // Removes a segment's copy from this store.
  void Drop(Segment& segment, Tally why);
  // Drops the policy's victim, and logs the decision.
  void Evict(Segment& victim, Tally why);
  bool EvictOne(const Need& need, Tally why);
  // Evicts, as far as the tenant may, until `data` and `index` are free once all erasures are
  // committed. Of that, the tenant needs `at_once` now, and the rest only saves commits.
  void EvictFor(Tenant& tenant, Bytes at_once, Bytes data, Bytes index, Tally why);
  bool WillHaveData(Bytes data) const;
  // Restores the headroom, in batches.
  void EvictAhead(Tenant& writer);
  // Whether this much more fits and still leaves the headroom well alone.
  bool HasRoomFor(Bytes data, uint64_t rows) const;

  void HurryCommit();
  void Committed(uint64_t changes);

  // For StoreSizer. An "address" is an offset in the data file. When a store shrinks from 10 GiB to
  // 8 GiB, its segments stay where they are, and its 10 GiB of addresses are 2 GiB too many: the
  // "excess". So 2 GiB of free addresses, anywhere in the file, are "retired": they are no longer
  // allocated, and holes are punched there. A store that grows again takes them back into use.
  void SetSize(const StoreSize& size) { size_ = size; }
  // No write starts between these two calls.
  void BeginResize();
  void EndResize() { resizing_ = false; }
  bool resizing() const { return resizing_; }
  // Whether segments must be evicted before the excess can be retired.
  bool IsOverfull() const { return !WillHave({}, {}); }
  Bytes excess() const;
  // Retires as much of the excess as is free. The result lists all retired addresses, old and new.
  // Where holes cannot be punched, only the file's end is retired, since it can be cut off.
  ExtentList RetireExcess();
  // The file has no holes below this address, so disk space can be allocated ahead up to here.
  Bytes solid_below() const;
  // Takes all free space out of use while holes are punched in it, until it is passed to Return.
  ExtentList BorrowFreeSpace();
  void Return(const ExtentList& borrowed);
  // Where holes cannot be punched: finds lower places for a batch of the segments that lie beyond
  // the size. The search goes on from the segment id `next`. Call RetireExcess first.
  std::vector<SsdMove> BeginMoves(size_t& next);
  // Lists the segments at their new places or, if they were not `copied`, drops them.
  void EndMoves(bool copied);

  // For StoreAttachment. The data file reaches up to `addresses`.
  void BeginRecovery(Bytes addresses, bool can_punch);
  // Takes the space of a row that the index holds. Fails if the row overlaps another, or if the
  // namespace is already listed under another row than `listed_as`. `note` is what the row
  // is charged for.
  [[nodiscard]] bool Recover(const SegmentRecord& record, const Namespace& space, const Note& note,
                             const NamespaceRecord& listed_as);
  // Orders no more changes until BeginRecovery.
  void StopChanges() { orders_changes_ = false; }
  // Removes a segment's copy but leaves its row and its space alone.
  void Forget(Segment& segment);
  // Once all copies are forgotten: frees all space, and numbers the changes anew.
  void Reset();

  const StoreSize& size() const { return size_; }
  bool has_running_writes() const { return running_writes_ > 0; }
  bool awaits_erasure() const { return !erasures_.empty(); }
  uint64_t changes() const { return changes_; }
  uint64_t committed() const { return committed_; }
  // The latest change that adds a segment or a pin, and so must not be lost.
  uint64_t last_addition() const { return last_addition_; }
  Bytes erasing() const { return erasing_data_; }
  Bytes index_used() const { return index_used_ - erasing_index_; }
  Bytes used() const {
    return allocator_.used() - erasing_data_ - retired_bytes_ - borrowed_bytes_;
  }

 private:
  // Space that is free once `change` is committed.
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

  // A namespace has a row in this store's index while it has segments here.
  struct ListedNamespace {
    NamespaceRow row{};
    Bytes cost;
    uint64_t segments = 0;
  };

  void WriteRow(const Namespace& space, ListedNamespace& listed);
  void LeaveNamespace(const Namespace& space);
  void RemoveCopy(Segment& segment, WriteVerdict verdict);
  void Relocate(Segment& segment, const SsdMove& move);
  void Erase(IndexChange change, ExtentList extents, Bytes index_cost);
  Bytes IndexHeadroom() const;
  bool WillHave(Bytes data, Bytes index) const;

  CoreContext& context_;
  Inventory& inventory_;
  const StoreId store_;
  StoreSize size_;
  ExtentAllocator allocator_;
  absl::flat_hash_map<const Namespace*, ListedNamespace> namespaces_;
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
  size_t running_writes_ = 0;
  int64_t last_row_ = 0;
  uint64_t changes_ = 0;
  uint64_t last_addition_ = 0;
  uint64_t hurried_ = 0;
  uint64_t committed_ = 0;
};

}  // namespace kvtier::daemon
