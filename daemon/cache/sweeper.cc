#include "daemon/cache/sweeper.h"

#include <algorithm>
#include <bit>

namespace kvtier::daemon {
namespace {

constexpr size_t kSlice = 1024;
constexpr std::chrono::milliseconds kRetryTime{250};

bool IsInUse(const Segment& segment) {
  return segment.leases > 0 || segment.locks > 0 || segment.gpu_locks > 0 ||
         segment.ram == RamState::kReading;
}

void Count(const Segment& segment, Sweep& sweep) {
  ++sweep.segments;
  sweep.bytes += Padded(segment.size());
}

void Spare(const Segment& segment, Sweep& sweep) { sweep.spared_bytes += Padded(segment.size()); }

}  // namespace

bool Sweeper::Continue(Sweep& sweep) {
  if (sweep.chore == Chore::kEvictDown) return EvictDown(sweep);
  if (!sweep.key.empty()) {
    VisitChains(sweep);
    return false;
  }
  Inventory& inventory = tiers_.inventory;
  for (const size_t end = std::min(sweep.next + kSlice, inventory.id_count()); sweep.next < end;
       ++sweep.next) {
    Segment& segment = inventory[static_cast<SegmentId>(sweep.next)];
    if (segment.node != nullptr &&
        (sweep.model.empty() || segment.node->space->record.model == sweep.model))
      Visit(segment, sweep);
  }
  if (sweep.next < inventory.id_count()) return true;
  spaces_.Sweep();
  return false;
}

void Sweeper::VisitChains(Sweep& sweep) {
  for (const Namespace* space : spaces_.OfModel(sweep.model)) {
    for (const Node* node = space->Find(sweep.key); node != nullptr; node = node->parent) {
      for (Segment* segment : node->slots) {
        if (segment != nullptr) Visit(*segment, sweep);
      }
    }
  }
}

void Sweeper::Visit(Segment& segment, Sweep& sweep) {
  if (!segment.stored()) return;
  const bool outdated = segment.node->space->outdated;
  if (sweep.chore == Chore::kRemoveOutdated) {
    if (outdated && IsInUse(segment)) spared_.push_back(segment.id);
    if (outdated) Remove(segment, sweep);
  } else if (sweep.chore == Chore::kRemoveIdle) {
    const std::chrono::seconds idle(WholeSeconds(tiers_.context.now) - segment.last_use);
    // Both times are rounded down, so an equal count may be up to a second short.
    if (idle > sweep.idle || sweep.idle == Duration()) Remove(segment, sweep);
  } else if (!outdated && segment.pinned == (sweep.chore == Chore::kUnpin)) {
    if (sweep.chore != Chore::kCountUnpinned &&
        !tiers_.SetPinned(segment, sweep.chore == Chore::kPin))
      return Spare(segment, sweep);
    Count(segment, sweep);
  }
}

void Sweeper::Remove(Segment& segment, Sweep& sweep, Tally why) {
  if (IsInUse(segment) || (segment.pinned && sweep.chore == Chore::kRemoveIdle))
    return Spare(segment, sweep);
  Count(segment, sweep);
  const Bytes size = Padded(segment.size());
  const bool in_ram = segment.ram == RamState::kPresent;
  sweep.freed[Tier::kGpu] += size * std::popcount(segment.gpus);
  if (segment.ssd == SsdState::kQueued) tiers_.writes.Dequeue(segment, Tally::kRefusedRemoved);
  if (segment.ssd == SsdState::kPresent) {
    sweep.freed[Tier::kSsd] += TotalSize(segment.ssd_extents);
    tiers_.ssd.Drop(segment, why);
  }
  if (!in_ram) return;
  sweep.freed[Tier::kRam] += size;
  tiers_.context.counters.Count(Tier::kRam, why);
  tiers_.ram.Vacate(segment);
}

bool Sweeper::EvictDown(Sweep& sweep) {
  const Tier tier = tiers_.context.config.ssd > Bytes(0) ? Tier::kSsd : Tier::kRam;
  const auto used = [&] { return tier == Tier::kSsd ? tiers_.ssd.used() : tiers_.ram.used(); };
  for (size_t step = 0; step < kSlice; ++step) {
    const Bytes before = used();
    const Bytes ram_before = tiers_.ram.used();
    if (before <= sweep.down_to) return false;
    if (!(tier == Tier::kSsd ? tiers_.ShrinkSsd()
                             : tiers_.ram.EvictOne(Tally::kEvictedByOperator))) {
      sweep.spared_bytes = before;
      return false;
    }
    ++sweep.segments;
    sweep.bytes += before - used();
    sweep.freed[Tier::kRam] += ram_before - tiers_.ram.used();
    sweep.freed[tier] = sweep.bytes;
  }
  return true;
}

void Sweeper::Evict(const Namespace& space) {
  const std::vector<Segment*> segments = space.Segments();
  if (std::ranges::any_of(segments, [](const Segment* segment) {
        return IsInUse(*segment) || segment->pinned || !segment->stored();
      }))
    return;
  Sweep sweep;
  for (Segment* segment : segments) Remove(*segment, sweep, Tally::kEvictedEntryLimit);
}

void Sweeper::Tick() {
  if (spared_.empty() || tiers_.context.now < next_retry_) return;
  next_retry_ = tiers_.context.now + kRetryTime;
  Sweep late{Chore::kRemoveOutdated};
  for (const SegmentId id : std::exchange(spared_, {})) {
    if (Segment& segment = tiers_.inventory[id]; segment.node != nullptr) Visit(segment, late);
  }
  spaces_.Sweep();
}

}  // namespace kvtier::daemon
