#include "daemon/cache/write_behind.h"

#include "base/errors.h"

namespace kvtier::daemon {
namespace {

constexpr std::chrono::seconds kPauseAfterError{1};

// The nearest stored segment without which this one is of no use, unless the SSD has that one too
// or will get it.
Segment* AncestorMissingFromSsd(const Segment& segment) {
  if (segment.node->space->RuleOf(segment.slot) != HitRule::kEverySegment) return nullptr;
  for (const Node* node = segment.node->parent; node != nullptr; node = node->parent) {
    if (Segment* ancestor = node->StoredAt(segment.slot))
      return ancestor->ssd == SsdState::kAbsent ? ancestor : nullptr;
  }
  return nullptr;
}

}  // namespace

std::optional<bool> WriteBehind::IsFree(Bytes size) const {
  if (context_.config.ssd == Bytes(0) || paused()) return std::nullopt;
  return space_.HasSpare(queued_bytes_ + size, queue_.size() + 1);
}

void WriteBehind::Offer(Segment& segment, Occasion occasion) {
  if (segment.ssd != SsdState::kAbsent || context_.config.ssd == Bytes(0) || !health_.attached())
    return;
  const SegmentFacts facts = FactsOf(segment);
  const Judgement judgement =
      segment.pinned ? Judgement{true, Reason::kAlways}
                     : inventory_.policy().AdmitToSsd(
                           segment.id, occasion,
                           space_.HasSpare(queued_bytes_ + facts.size, queue_.size() + 1));
  context_.Log(judgement.yes ? Action::kAdmit : Action::kRefuse, Tier::kSsd, facts, judgement);
  segment.on_probation = !judgement.yes && occasion == Occasion::kUse;
  segment.ssd_declined = !judgement.yes && occasion == Occasion::kLeaving;
  if (judgement.yes) return Queue(segment, occasion == Occasion::kLeaving);
  if (segment.ssd_declined) context_.counters.Count(Tier::kSsd, Tally::kRefusedByPolicy);
  inventory_.Settle(segment);
}

void WriteBehind::Queue(Segment& segment, bool demoting) {
  absl::InlinedVector<Segment*, 4> upwards;
  for (Segment* next = &segment; next != nullptr; next = AncestorMissingFromSsd(*next))
    upwards.push_back(next);
  for (auto next = upwards.rbegin(); next != upwards.rend(); ++next) {
    (*next)->row = space_.NextRow();
    (*next)->demoting = demoting;
    (*next)->on_probation = false;

    Enqueue(**next);
  }
}

void WriteBehind::QueueStranded() {
  if (!health_.attached()) return;
  while (Segment* segment = inventory_.Victim(Pool::kStrandedRam)) Queue(*segment, false);
}

// Ahead of need, so that a publish or a restore seldom waits for a demotion.
void WriteBehind::EndProbation(Bytes kept) {
  while (inventory_.probation_bytes() > kept)
    Offer(*inventory_.Victim(Pool::kProbation), Occasion::kLeaving);
}

void WriteBehind::Enqueue(Segment& segment) {
  queue_.try_emplace(segment.row, &segment, context_.now);
  queued_bytes_ += Padded(segment.size());
  inventory_.SetSsdState(segment, SsdState::kQueued);
  inventory_.Settle(segment);
}

bool WriteBehind::Demote(Segment& segment) {
  if (paused()) return false;
  if (!segment.ssd_declined) Offer(segment, Occasion::kLeaving);
  segment.demoting = segment.ssd == SsdState::kQueued;
  return segment.demoting;
}

void WriteBehind::Dequeue(Segment& segment, Tally why) {
  context_.counters.Count(Tier::kSsd, why);
  queue_.erase(segment.row);
  queued_bytes_ -= Padded(segment.size());
  inventory_.SetSsdState(segment, SsdState::kAbsent);
}

uint64_t WriteBehind::QueuedBefore(Time time) const {
  constexpr uint64_t kMostLookedAt = 100000;
  uint64_t count = 0;
  auto next = queue_.begin();
  for (uint64_t seen = 0; next != queue_.end() && seen < kMostLookedAt; ++next, ++seen)
    count += next->second.second < time ? 1 : 0;
  return count;
}

void WriteBehind::Pump() {
  if (!paused()) EndProbation(context_.config.ram / 2);
  const size_t writing = writing_.size();
  while (!paused() && !space_.resizing() && !queue_.empty() && StartNext()) {
  }
  if (writing_.size() > writing) space_.EvictAhead();
  FinishFlushes();
}

// Returns false when the queue's head has to wait.
bool WriteBehind::StartNext() {
  Segment& segment = *queue_.begin()->second.first;
  const Time queued = queue_.begin()->second.second;
  const Bytes size = Padded(segment.size());
  if (!writing_.empty() && writing_bytes_ + size > context_.config.io_window) return false;
  if (size > context_.config.ssd || AncestorMissingFromSsd(segment) != nullptr) {
    Skip(segment,
         size > context_.config.ssd ? Tally::kRefusedTooLarge : Tally::kRefusedAncestorMissing);
    return true;
  }
  if (!space_.Allocate(segment)) {
    if (MakeRoom(segment)) return false;
    Skip(segment, Tally::kRefusedNoRoom);
    return true;
  }
  if (!inventory_.policy().SpendOnWrite(size) && !segment.pinned) {
    space_.Deallocate(segment);
    Skip(segment, Tally::kRefusedByPolicy);
    return true;
  }
  queue_.erase(queue_.begin());
  queued_bytes_ -= size;
  writing_.insert(segment.row);
  writing_bytes_ += size;
  ++segment.locks;
  health_.Begin(SsdHealth::Op::kWrite);
  inventory_.SetSsdState(segment, SsdState::kWriting);
  inventory_.Settle(segment);
  const Cause cause = segment.demoting ? Cause::kDemotion : Cause::kWriteBehind;
  context_.orders.emplace_back(WriteSegment{segment.id, cause, IdentityOf(segment),
                                            segment.ram_extents, segment.ssd_extents, queued});
  return true;
}

// Evicts for a whole window, so that one commit serves many writes. Returns whether waiting can
// bring room.
bool WriteBehind::MakeRoom(const Segment& segment) {
  const Bytes size = Padded(segment.size());
  const Bytes batch =
      std::max(size, std::min({queued_bytes_, context_.config.io_window, context_.config.ssd / 8}));
  space_.EvictFor(
      batch, IndexCost(segment.node->key_size, 1) * std::min<uint64_t>(batch / size, queue_.size()),
      Tally::kEvictedCapacity);
  // A row of many extents costs more than was made room for.
  if (!space_.awaits_commit()) space_.EvictOne(Tally::kEvictedCapacity);
  if (space_.awaits_commit()) space_.HurryCommit();
  return space_.awaits_commit() || !writing_.empty();
}

void WriteBehind::Skip(Segment& segment, Tally why) {
  Dequeue(segment, why);
  segment.demoting = false;
  segment.ssd_declined = true;
  inventory_.Settle(segment);
}

void WriteBehind::WriteDone(Segment& segment, const absl::StatusOr<uint64_t>& checksum,
                            Bytes unused) {
  writing_.erase(segment.row);
  writing_bytes_ -= Padded(segment.size());
  --segment.locks;
  health_.End(SsdHealth::Op::kWrite, checksum.status());
  if (!checksum.ok()) {
    space_.Deallocate(segment);
    Enqueue(segment);
    Fail(checksum.status());
    return;
  }
  if (!paused()) last_error_ = absl::OkStatus();
  segment.checksum = *checksum;
  context_.counters.Count(
      Tier::kSsd, segment.demoting ? Tally::kAdmittedDemotion : Tally::kAdmittedWriteBehind);
  segment.demoting = false;
  if (unused > Bytes(0)) space_.Trim(segment, unused);
  space_.List(segment);
  inventory_.SetSsdState(segment, SsdState::kPresent);
  inventory_.Settle(segment);
}

void WriteBehind::CommitDone(const absl::Status& status) {
  health_.End(SsdHealth::Op::kCommit, status);
  if (!status.ok()) {
    Fail(status);
  } else if (queue_.empty() && writing_.empty()) {
    last_error_ = absl::OkStatus();
  }
}

void WriteBehind::Fail(const absl::Status& status) {
  last_error_ = status;
  paused_until_ = context_.now + kPauseAfterError;
  for (const PendingFlush& flush : std::exchange(flushes_, {})) FailFlush(flush.id, status);
}

void WriteBehind::FailFlush(TransferId flush, const absl::Status& cause) {
  context_.Notify(flush, FlushFinished{Error(Code::kUnavailable, "the SSD does not take writes: {}",
                                             Message(cause))});
}

void WriteBehind::Flush(TransferId flush, bool end_probation) {
  if (!health_.attached()) return FailFlush(flush, health_.reason());
  if (end_probation) EndProbation(Bytes(0));
  paused_until_ = Time::min();
  flushes_.push_back({flush, space_.NextRow()});
}

void WriteBehind::FinishFlushes() {
  for (PendingFlush& flush : flushes_) {
    const bool written = (queue_.empty() || queue_.begin()->first > flush.before) &&
                         (writing_.empty() || *writing_.begin() > flush.before);
    if (flush.change || !written) continue;
    flush.change = space_.changes();
    space_.HurryCommit();
  }
  std::erase_if(flushes_, [this](const PendingFlush& flush) {
    const bool durable = health_.attached() && flush.change && *flush.change <= space_.committed();
    const bool blocked = flush.change
                             ? !health_.serves()
                             : !health_.takes_writes() && (writing_.empty() || !health_.serves());
    if (durable) {
      context_.Notify(flush.id, FlushFinished{});
    } else if (blocked) {
      FailFlush(flush.id, health_.reason());
    }
    return durable || blocked;
  });
}

}  // namespace kvtier::daemon
