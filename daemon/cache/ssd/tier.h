#pragma once

#include "daemon/cache/ssd/flushes.h"
#include "daemon/cache/ssd/placement.h"
#include "daemon/cache/ssd/usage_saver.h"
#include "daemon/cache/status.h"
#include "daemon/cache/victims.h"

namespace kvtier::daemon {

// The SSD tier as the rest of the core sees it: any number of stores that act as one. A segment
// (the KV of one run of a prompt's tokens) has a copy on one store at most. When a store stops
// taking writes, the others take over its queue.
class SsdTier {
 public:
  SsdTier(CoreContext& context, Inventory& inventory);

  // Asks the policy whether a segment that only RAM holds is worth a write. If so, queues the
  // segment, after any earlier segments of its prompt that are not written yet. If the policy says
  // no when the segment is published or hit, the segment stays in RAM "on probation". The policy is
  // asked again when such segments fill seven eighths of RAM, and before the segment is evicted.
  //
  // With `enough`, queueing stops after that many bytes of the prompt's head. The rest of the
  // prompt stays in RAM, where it may be hit or grow cold without ever costing a write.
  void Offer(Segment& segment, Occasion occasion, std::optional<Bytes> enough = std::nullopt);
  // Call this before evicting a segment's only copy from RAM. Returns true if the policy wants the
  // segment written, so that waiting for the running writes will save it or make room without it.
  bool Demote(Segment& segment);
  // Queues the RamOnly segments that have later segments of their prompt on the SSD. Losing one
  // would make those useless, so it cannot leave RAM until it is written.
  void QueueUnwrittenAncestors();
  // Takes a Queued segment out of its queue.
  void Dequeue(Segment& segment, Tally why);

  // Removes the segment's SSD copy.
  void Drop(Segment& segment, Tally why) { StoreOf(segment).space.Drop(segment, why); }
  // On `store`, or on any store.
  Victims victims(std::optional<StoreId> store = std::nullopt) const {
    return {context_.tenants, inventory_, Pool::kSsd, store};
  }
  // Does nothing, and returns false, for a null `victim`.
  bool Evict(Segment* victim, Tally why);
  // A segment can be stored before its parent is known. Call this once `node` has got its parent,
  // to record that in the stores' indexes.
  void NoteParent(const Node& node);
  // Likewise once it has got its note.
  void SaveNote(const Node& node);
  // Records the namespace's tenant and fields in the indexes that lack them, as older formats do.
  void CompleteRows(const Namespace& space);
  bool HoldsOutdated(StoreId store) const { return stores_[store].space.HoldsOutdated(); }

  // Half of the slowest tier, so that the cache can still work.
  Bytes PinLimit() const;
  // False if that would pass the limit, or if the segment cannot be written now. A pinned segment
  // is written to the SSD whatever the policy thinks of it.
  bool SetPinned(Segment& segment, bool pinned);

  void BeginRead(ReadSegment order, StoreId store);
  void EndRead(StoreId store, const absl::Status& status);
  void Complete(const WriteDone& done);
  void Complete(const CommitDone& done);
  void Complete(const ProbeDone& done) { stores_[done.store].health.ProbeDone(done.status); }
  void Complete(const ResizeDone& done) { stores_[done.store].sizer.Done(done.status); }

  // Offers a few of the segments on probation for the last time. Returns whether more are left.
  bool EndSomeProbation();
  // Unless `queued_only`, it first offers the segments on probation, and saves the last uses.
  void StartFlush(TransferId flush, bool queued_only);
  void StartResize(TransferId resize, StoreId store, const StoreSize& size, Reclaim reclaim);
  void SetReserve(StoreId store, const absl::Status& status);

  void Tick(Duration passed);
  // `evict` frees one segment's space in a store that has to shrink, or returns false.
  void PumpResizes(absl::FunctionRef<bool(StoreId)> evict);
  // Whether PumpResizes has more to evict at once.
  bool is_evicting() const;
  UsageSaver& usage() { return usage_; }
  // Starts the writes that can start, and finishes the flushes that are done.
  void PumpWrites();
  // See WriteQueue::BeginStep.
  void BeginStep();

  bool exists() const { return !stores_.empty(); }
  // The stores that can be read now.
  StoreSet serving() const;
  bool Serves(const Segment& segment) const {
    return segment.on_ssd() && stores_[segment.ssd().store].health.serves();
  }
  // Whether a write of this size would evict nothing; no value while no store takes writes.
  std::optional<bool> IsFree(Bytes size) const;
  // Whether writes will finish, and so make RAM evictable, without anything else happening.
  bool working() const;
  // Reads that keep their RAM but cannot be waited for, because their store is out of service.
  size_t stuck_reads() const;
  uint64_t QueuedBefore(Time time) const;
  Bytes unwritten() const;
  Bytes used() const;
  Bytes capacity() const;
  std::vector<StoreStatus> Status() const;

 private:
  friend class StoreAttachment;

  Store& StoreOf(const Segment& segment) { return stores_[*segment.store()]; }
  bool any_attached() const;
  bool takes_writes() const;
  bool HasRoomFor(Bytes size) const;
  void Queue(Segment& segment, bool demoting, std::optional<Bytes> enough = std::nullopt);
  void EndProbation(Bytes kept);

  CoreContext& context_;
  Inventory& inventory_;
  Stores stores_;
  StoreChooser placement_{stores_};
  Flushes flushes_{context_, stores_};
  UsageSaver usage_{context_, inventory_, stores_};
  uint64_t last_ticket_ = 0;
};

}  // namespace kvtier::daemon
