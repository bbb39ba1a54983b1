#pragma once

#include <span>
#include <vector>

#include "absl/container/btree_map.h"
#include "absl/container/btree_set.h"
#include "daemon/cache/ssd_health.h"
#include "daemon/cache/ssd_space.h"

namespace kvtier::daemon {

// Writes segments from RAM to the SSD, oldest first and ancestors before descendants. Only a
// window of bytes is in flight and locked. The rest wait in RAM. A publish that needs their room
// waits for their writes; only a load that has run out of patience, or a failing disk, makes them
// leave unwritten. A segment for which no room can be
// made is skipped, and tried again at its next use.
class WriteBehind {
 public:
  WriteBehind(CoreContext& context, Inventory& inventory, SsdSpace& space, SsdHealth& health)
      : context_(context), inventory_(inventory), space_(space), health_(health) {}

  // Queues a segment that only RAM holds, if the policy finds that worth a write. One that is
  // refused at a use is on probation: it is offered again when half of RAM is, and before it
  // leaves.
  void Offer(Segment& segment, Occasion occasion);
  // Whether a write of this size would evict nothing; no value while the SSD takes no writes.
  std::optional<bool> IsFree(Bytes size) const;
  // Gives skipped segments another try if they can leave RAM in no other way.
  void QueueStranded();
  // RAM wants its last copy gone. Returns whether a write is on its way.
  bool Demote(Segment& segment);
  // Takes a segment out of the queue. The caller settles it.
  void Dequeue(Segment& segment, Tally why);

  void Flush(TransferId flush, bool end_probation);
  // Starts the writes that can start, and finishes the flushes that are done.
  void Pump();
  void WriteDone(Segment& segment, const absl::StatusOr<uint64_t>& checksum, Bytes unused);
  void CommitDone(const absl::Status& status);

  // Whether writes will finish, and so make RAM evictable, without anything else happening.
  bool working() const {
    return (!writing_.empty() && health_.serves()) || (!queue_.empty() && !paused());
  }
  // How many of the queue have waited since before `time`; counted up to a bound that keeps it
  // quick.
  uint64_t QueuedBefore(Time time) const;
  Bytes unwritten() const { return queued_bytes_ + writing_bytes_; }
  absl::Status last_error() const {
    return health_.takes_writes() ? last_error_ : health_.reason();
  }

 private:
  struct PendingFlush {
    TransferId id;
    SegmentRow before;               // It waits for the writes of earlier rows,
    std::optional<uint64_t> change;  // and then for the commit of this change.
  };

  bool paused() const { return context_.now < paused_until_ || !health_.takes_writes(); }
  // Behind those of its ancestors that need it too.
  void Queue(Segment& segment, bool demoting);
  void EndProbation(Bytes kept);
  void Enqueue(Segment& segment);
  bool StartNext();
  bool MakeRoom(const Segment& segment);
  void Skip(Segment& segment, Tally why);
  void Fail(const absl::Status& status);
  void FailFlush(TransferId flush, const absl::Status& cause);
  void FinishFlushes();

  CoreContext& context_;
  Inventory& inventory_;
  SsdSpace& space_;
  SsdHealth& health_;
  absl::btree_map<SegmentRow, std::pair<Segment*, Time>> queue_;  // With when each joined it.
  absl::btree_set<SegmentRow> writing_;
  Bytes queued_bytes_;
  Bytes writing_bytes_;
  Time paused_until_ = Time::min();
  absl::Status last_error_;
  std::vector<PendingFlush> flushes_;
};

}  // namespace kvtier::daemon
