#pragma once

#include "absl/container/btree_map.h"
#include "absl/container/btree_set.h"
#include "absl/functional/function_ref.h"
#include "daemon/cache/ssd/health.h"
#include "daemon/cache/ssd/space.h"

namespace kvtier::daemon {

// The nearest stored segment without which `segment` is of no use, if only RAM holds that one and
// it is not queued either.
Segment* UnwrittenAncestorOf(const Segment& segment);

// Writes segments from RAM to one store, each tenant's oldest first. Only a window of bytes is in
// flight, and locked in RAM; the other segments wait in RAM unlocked. A failed write goes back into
// the queue, which then pauses for a second.
class WriteQueue {
 public:
  struct Entry {
    Segment* segment = nullptr;
    WriteTicket ticket{};
    uint64_t turn = 0;  // See Tenants::NextWriteTurn.
    Time since;
    bool demoting = false;     // RAM needs the segment's room, or soon will.
    uint8_t stores_tried = 0;  // That had no room for the segment.
    SegmentRow row{};          // Once the write has started.
    bool with_note = false;    // Likewise: the row has room for the position's note.
  };

  // What a write may need of the other stores.
  struct Others {
    // May name a queue that takes over a segment for which this store can make no room.
    absl::FunctionRef<WriteQueue*(const Entry&)> find_queue;
    // Evicts one of the tenant's segments from any store, or returns false.
    absl::FunctionRef<bool(const Tenant&)> evict_own;
  };

  WriteQueue(CoreContext& context, Inventory& inventory, StoreId store, StoreSpace& space,
             StoreHealth& health)
      : context_(context), inventory_(inventory), store_(store), space_(space), health_(health) {}

  // The segment must be in RAM, and in no other queue.
  void Add(const Entry& entry);
  // Takes out the oldest entry, which the caller must Add to another queue.
  std::optional<Entry> TakeOldest();
  // Takes a Queued segment out, and leaves it RamOnly.
  void Remove(Segment& segment, Tally why, WriteVerdict verdict);
  void MarkDemoting(const Segment& segment);

  // Starts the writes that can start. A segment that finds no room is skipped until its next use.
  void Pump(const Others& others);
  // Pump starts kStartsInAStep writes at most from one such call to the next.
  void BeginStep() { started_in_step_ = 0; }
  void Complete(const WriteDone& done);
  void Complete(const CommitDone& done);
  // Ends the pause after a failure.
  void RetryNow() { paused_until_ = Time::min(); }

  bool paused() const { return context_.now < paused_until_ || !health_.takes_writes(); }
  // Whether `more` bytes would fit behind the queue without evicting anything.
  bool HasRoomFor(Bytes more) const {
    return space_.HasRoomFor(queued_bytes_ + more, queued_.size() + 1);
  }
  // Whether all tickets up to `last` are written. Fails if they are not, and a fault is the reason.
  absl::StatusOr<bool> HasWritten(WriteTicket last) const;
  // How many entries have waited since before `time`; counted up to a bound that keeps it quick.
  uint64_t QueuedBefore(Time time) const;
  bool has_queued() const { return !queued_.empty(); }
  bool expects_completion() const { return !writing_.empty() && health_.serves(); }
  Bytes unwritten() const { return queued_bytes_ + writing_bytes_; }
  absl::Status last_error() const {
    return health_.takes_writes() ? last_error_ : health_.reason();
  }

 private:
  Entry Take(WriteTicket ticket);
  const Entry& first() const { return queued_.at(by_turn_.begin()->second); }
  // Returns false when the first entry has to wait.
  bool StartFirst(const Others& others);
  bool MakeRoom(const Segment& segment);
  void Fail(const absl::Status& status);

  CoreContext& context_;
  Inventory& inventory_;
  const StoreId store_;
  StoreSpace& space_;
  StoreHealth& health_;
  absl::btree_map<WriteTicket, Entry> queued_;
  absl::btree_set<std::pair<uint64_t, WriteTicket>> by_turn_;  // Of the same entries.
  absl::btree_map<WriteTicket, Entry> writing_;
  size_t started_in_step_ = 0;
  Bytes queued_bytes_;
  Bytes writing_bytes_;
  Time paused_until_ = Time::min();
  absl::Status last_error_;
};

}  // namespace kvtier::daemon
