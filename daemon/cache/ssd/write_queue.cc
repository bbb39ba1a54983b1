#include "daemon/cache/ssd/write_queue.h"

namespace kvtier::daemon {
namespace {

constexpr std::chrono::seconds kPauseAfterError{1};

}  // namespace

Segment* UnwrittenAncestorOf(const Segment& segment) {
  if (segment.stands_alone()) return nullptr;
  for (const Node* node = segment.node().parent; node != nullptr; node = node->parent) {
    if (Segment* ancestor = node->StoredAt(segment.slot()))
      return ancestor->is<RamOnly>() ? ancestor : nullptr;
  }
  return nullptr;
}

void WriteQueue::Add(const Entry& entry) {
  queued_.emplace(entry.ticket, entry);
  by_turn_.emplace(entry.turn, entry.ticket);
  queued_bytes_ += Padded(entry.segment->size());
  inventory_.Move(*entry.segment, Queued{entry.segment->ram(), entry.ticket, store_});
}

WriteQueue::Entry WriteQueue::Take(WriteTicket ticket) {
  const Entry entry = queued_.extract(ticket).mapped();
  by_turn_.erase({entry.turn, ticket});
  queued_bytes_ -= Padded(entry.segment->size());
  return entry;
}

std::optional<WriteQueue::Entry> WriteQueue::TakeOldest() {
  return queued_.empty() ? std::nullopt : std::optional(Take(queued_.begin()->first));
}

void WriteQueue::Remove(Segment& segment, Tally why, WriteVerdict verdict) {
  context_.counters.Count(Tier::kSsd, why);
  Take(segment.as<Queued>().ticket);
  inventory_.Move(segment, RamOnly{segment.ram(), verdict});
}

void WriteQueue::MarkDemoting(const Segment& segment) {
  queued_.at(segment.as<Queued>().ticket).demoting = true;
}

void WriteQueue::Pump(const Others& others) {
  Tenant* last_to_start = nullptr;
  while (!paused() && !space_.resizing() && !queued_.empty() && started_in_step_ < kStartsInAStep) {
    Tenant& tenant = TenantOf(*first().segment);
    const size_t writing = writing_.size();
    if (!StartFirst(others)) break;
    if (writing_.size() > writing) last_to_start = &tenant;
  }
  if (last_to_start != nullptr) space_.EvictAhead(*last_to_start);
}

bool WriteQueue::StartFirst(const Others& others) {
  Entry entry = first();
  Segment& segment = *entry.segment;
  const auto skip = [&](Tally why) {
    Remove(segment, why, WriteVerdict::kDeclined);
    return true;
  };
  // Its tenant may have been erased from this store already.
  if (segment.node().space->outdated) return skip(Tally::kRefusedRemoved);
  const Bytes size = Padded(segment.size());
  if (!writing_.empty() && writing_bytes_ + size > context_.config.write_window) return false;
  if (UnwrittenAncestorOf(segment) != nullptr) return skip(Tally::kRefusedAncestorMissing);
  const Tenant& tenant = TenantOf(segment);
  const uint64_t ceiling = tenant.CeilingOf(Resource::kSsd);
  while (!segment.pinned() && tenant.used[Resource::kSsd] + size.count() > ceiling) {
    if (size > tenant.quota.ssd.limit) return skip(Tally::kRefusedTenantLimit);
    if (others.evict_own(tenant)) continue;
    const bool own_writes_run = std::ranges::any_of(writing_, [&](const auto& running) {
      return &TenantOf(*running.second.segment) == &tenant;
    });
    return !own_writes_run && skip(Tally::kRefusedTenantLimit);
  }

  const bool too_large = size > space_.size().data;
  const std::optional<SsdCopy> place = too_large ? std::nullopt : space_.Allocate(segment);
  if (!place) {
    if (!too_large && MakeRoom(segment)) return false;
    ++entry.stores_tried;
    WriteQueue* other = others.find_queue(entry);
    if (other == nullptr) return skip(too_large ? Tally::kRefusedTooLarge : Tally::kRefusedNoRoom);
    Take(entry.ticket);
    other->Add(entry);
    return true;
  }
  if (!inventory_.policy().SpendOnWrite(size) && !segment.pinned()) {
    space_.Deallocate(segment, *place);
    return skip(Tally::kRefusedByPolicy);
  }

  entry.row = place->row;
  entry.with_note = place->has_note;
  context_.tenants.NoteWriteStarted(entry.turn);
  Take(entry.ticket);
  writing_.emplace(entry.ticket, entry);
  writing_bytes_ += size;
  ++started_in_step_;
  health_.Begin(StoreHealth::Op::kWrite);
  inventory_.Lock(segment);
  inventory_.Move(segment, Writing{segment.ram(), place->extents, entry.ticket, store_});
  context_.Tell(
      store_,
      WriteSegment{segment.id(), entry.demoting ? Cause::kDemotion : Cause::kWriteBehind,
                   IdentityOf(segment), segment.ram(), place->extents, entry.since, tenant.flow()});
  return true;
}

// Evicts for a whole window, so that one commit serves many writes. Returns whether waiting can
// bring room.
bool WriteQueue::MakeRoom(const Segment& segment) {
  const Bytes size = Padded(segment.size());
  const Bytes batch = std::max(
      size, std::min({queued_bytes_, context_.config.write_window, space_.size().data / 8}));
  const uint64_t rows = std::min<uint64_t>(batch / size, queued_.size());
  Tenant& tenant = TenantOf(segment);
  space_.EvictFor(tenant, size, batch, IndexCost(segment.node().key_size, 1) * rows,
                  Tally::kEvictedCapacity);
  // A row with many extents or a note costs more than was made room for.
  if (!space_.awaits_erasure() && space_.WillHaveData(size))
    space_.EvictOne({tenant, Resource::kEntries, 1}, Tally::kEvictedCapacity);
  if (space_.awaits_erasure()) space_.HurryCommit();
  return space_.awaits_erasure() || !writing_.empty();
}

void WriteQueue::Complete(const WriteDone& done) {
  Segment& segment = inventory_[done.segment];
  const Writing write = segment.as<Writing>();
  Entry entry = writing_.extract(write.ticket).mapped();
  writing_bytes_ -= Padded(segment.size());
  health_.End(StoreHealth::Op::kWrite, done.status);
  SsdCopy copy{.extents = write.destination,
               .checksum = done.checksum,
               .row = entry.row,
               .store = store_,
               .has_note = entry.with_note};
  if (done.status.ok()) {
    if (!paused()) last_error_ = absl::OkStatus();
    context_.counters.Count(
        Tier::kSsd, entry.demoting ? Tally::kAdmittedDemotion : Tally::kAdmittedWriteBehind);
    space_.List(segment, std::move(copy), done.unused);
  } else {
    space_.Deallocate(segment, copy);
    entry.since = context_.now;
    Add(entry);
    Fail(done.status);
  }
  inventory_.Unlock(segment);
}

void WriteQueue::Complete(const CommitDone& done) {
  health_.End(StoreHealth::Op::kCommit, done.status);
  if (!done.status.ok()) {
    Fail(done.status);
  } else if (queued_.empty() && writing_.empty()) {
    last_error_ = absl::OkStatus();
  }
}

void WriteQueue::Fail(const absl::Status& status) {
  last_error_ = status;
  paused_until_ = context_.now + kPauseAfterError;
}

absl::StatusOr<bool> WriteQueue::HasWritten(WriteTicket last) const {
  const bool queued = !queued_.empty() && queued_.begin()->first <= last;
  if (!queued && (writing_.empty() || writing_.begin()->first > last)) return true;
  if (queued && context_.now < paused_until_) return last_error_;
  if (!health_.takes_writes() && !expects_completion()) return health_.reason();
  return false;
}

uint64_t WriteQueue::QueuedBefore(Time time) const {
  constexpr uint64_t kMostLookedAt = 100000;
  uint64_t count = 0;
  auto next = queued_.begin();
  for (uint64_t seen = 0; next != queued_.end() && seen < kMostLookedAt; ++next, ++seen)
    count += next->second.since < time ? 1 : 0;
  return count;
}

}  // namespace kvtier::daemon
