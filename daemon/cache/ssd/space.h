#pragma once

#include <deque>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "daemon/cache/inventory.h"
#include "daemon/cache/orders.h"
#include "storage/extent_allocator.h"

namespace kvtier::daemon {

// Accounts for one store's data file and index, and orders the changes to that index. A segment's
// space is reused only once the erasure of its row is committed, so a row never lists another
// segment's bytes, even after a crash.
class StoreSpace {
 public:
  StoreSpace(CoreContext& context, Inventory& inventory, StoreId store);

  // Finds room for a segment and its row, if there is room without evicting.
  std::optional<SsdCopy> Allocate(const Segment& segment);
  // Takes that room back when the segment is not written after all.
  void Deallocate(const Segment& segment, const ExtentList& extents);
  // Adds the row of a segment that has been written. The last `unused` bytes of `copy` go back.
  void List(Segment& segment, SsdCopy copy, Bytes unused);
  // Orders an update that leaves what the rows cost as it is.
  void Update(IndexChange change);
  // Adds the tenant to the namespace's row, if the row was written before the tenant was known.
  void NoteTenant(const Namespace& space);
  void NoteTenants();

  // Removes a segment's copy from this store.
  void Drop(Segment& segment, Tally why);
  // Drops the policy's victim, and logs the decision.
  void Evict(Segment& victim, Tally why);
  bool EvictOne(Tally why);
  // Evicts, as far as possible, until this much is free once all erasures are committed.
  void EvictFor(Bytes data, Bytes index, Tally why);
  // Restores the headroom, in batches.
  void EvictAhead();
  // Whether this much more fits and still leaves the headroom well alone.
  bool HasRoomFor(Bytes data, uint64_t rows) const;

  void HurryCommit();
  void Committed(uint64_t changes);

  // For StoreSizer. After the size is lowered, the data file has more addresses than the size
  // allows; the difference is the "excess". To remove the excess, as many free addresses are
  // "retired": taken out of use, so that the disk space behind them can go back to the file system.
  // A larger size brings retired addresses back into use.
  void SetSize(const StoreSize& size) { size_ = size; }
  void BeginResize();
  void EndResize() { resizing_ = false; }
  bool resizing() const { return resizing_; }
  // Whether segments must be evicted before the excess can be retired.
  bool IsOverfull() const { return !WillHave({}, {}); }
  Bytes excess() const;
  // Retires as much as is free, and returns all retired addresses. Where holes cannot be punched,
  // only addresses beyond the size are retired, since only the file's end can go back.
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

  // For StoreAttachment. The data file reaches up to `addresses`.
  void BeginRecovery(Bytes addresses, bool can_punch);
  // Takes the space of a row that the index holds. Fails if the row overlaps another, or if the
  // namespace is already listed under another row than `listed_as`.
  [[nodiscard]] bool Recover(const SegmentRecord& record, const Namespace& space,
                             const NamespaceRecord& listed_as);
  // Orders no more changes until BeginRecovery.
  void StopChanges() { orders_changes_ = false; }
  // Removes a segment's copy but leaves its row and its space alone.
  void Forget(Segment& segment);
  // Once all copies are forgotten: frees all space, and numbers the changes anew.
  void Reset();

  const StoreSize& size() const { return size_; }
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
    bool has_tenant = false;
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
  int64_t last_row_ = 0;
  uint64_t changes_ = 0;
  uint64_t last_addition_ = 0;
  uint64_t hurried_ = 0;
  uint64_t committed_ = 0;
};

}  // namespace kvtier::daemon
