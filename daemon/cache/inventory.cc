#include "daemon/cache/inventory.h"

#include <bit>

#include "base/errors.h"

namespace kvtier::daemon {
namespace {

constexpr unsigned BitOf(Pool pool, bool set = true) { return set ? 1U << Index(pool) : 0; }

bool IsOnProbation(const Segment& segment) {
  return segment.is<RamOnly>() && segment.as<RamOnly>().verdict == WriteVerdict::kOnProbation;
}

// One bit for each pool that the segment belongs in.
unsigned PoolsOf(const Segment& segment) {
  const Node& node = segment.node();
  const bool in_both = segment.is<RamAndSsd>();
  const bool leased = segment.leases() > 0;
  const bool movable = segment.in_ram() && !segment.locked();
  const bool may_vanish = !segment.pinned() && (segment.stands_alone() || node.dependants == 0);
  const bool leads_to_ssd = !segment.stands_alone() && node.ssd_branches > 0;
  return BitOf(Pool::kRam,
               movable && (leased ? in_both && segment.delivered() : in_both || may_vanish)) |
         BitOf(Pool::kLeasedRam, movable && leased && in_both && !segment.delivered()) |
         BitOf(Pool::kSsd, !leased && !segment.pinned() && !leads_to_ssd &&
                               (in_both || (segment.is<SsdOnly>() && may_vanish))) |
         BitOf(Pool::kUnwrittenAncestors, segment.is<RamOnly>() && leads_to_ssd) |
         BitOf(Pool::kProbation, IsOnProbation(segment));
}

size_t EntriesFor(const Note& note) {
  constexpr size_t kBytesOfAnEntry = 256;
  return note == nullptr ? 0 : 1 + note->size() / kBytesOfAnEntry;
}

Bytes SizeOnSsd(const Segment& segment) {
  if (segment.is<Writing>()) return Padded(segment.size());
  return segment.on_ssd() ? TotalSize(segment.ssd().extents) : Bytes(0);
}

}  // namespace

void Inventory::SetTenant(Namespace& space, const std::string& name) {
  const std::vector<Segment*> segments = space.Segments();
  Bytes ram;
  for (Segment* segment : segments) {
    SetPools(*segment, 0);
    Count(*segment, false);
    ram += TotalSize(segment->ram());
  }
  context_.tenants.Subtract(space.tenant(), Resource::kRam, ram.count());
  const auto entries = static_cast<int64_t>(space.tree_entries);
  ChargeTree(space, -entries);
  space.SetTenant(name);
  ChargeTree(space, entries);
  context_.tenants.Add(space.tenant(), Resource::kRam, ram.count());
  for (Segment* segment : segments) {
    Count(*segment, true);
    UpdatePools(*segment);
  }
}

void Inventory::ChargeTree(Namespace& space, int64_t entries) {
  space.tree_entries += entries;
  context_.tenants.Add(space.tenant(), Resource::kEntries, entries);
}

void Inventory::SetNote(const Node& node, Note note) {
  ChargeTree(*node.space, static_cast<int64_t>(EntriesFor(note)));
  note_entries_ += EntriesFor(note);
  node.space->SetNote(node, std::move(note));
  observers_.on_position_change(node);
}

Node& Inventory::AddNode(Namespace& space, std::string_view key) {
  ++nodes_;
  ChargeTree(space, 1);
  return space.Insert(key);
}

void Inventory::Link(Node& child, Node& parent) {
  child.parent = &parent;
  AddDependant(parent);
  if (child.reaches_ssd()) ChangeSsdBranches(&parent, true);
  if (child.segments > 0) observers_.on_position_change(child);
}

void Inventory::Unlink(Node& child) {
  Node& parent = *std::exchange(child.parent, nullptr);
  if (child.reaches_ssd()) ChangeSsdBranches(&parent, false);
  observers_.on_position_change(child);
  RemoveDependant(parent);
}

void Inventory::AddDependant(Node& node) {
  if (node.dependants++ == 0) UpdatePools(node);
}

void Inventory::RemoveDependant(Node& node) {
  if (--node.dependants == 0) UpdatePools(node);
  Prune(&node);
}

void Inventory::Prune(Node* node) {
  while (node != nullptr && node->segments == 0 && node->dependants == 0) {
    Node* parent = node->parent;
    const size_t of_note = note_entries_ > 0 ? EntriesFor(node->space->NoteOf(*node)) : 0;
    note_entries_ -= of_note;
    ChargeTree(*node->space, -static_cast<int64_t>(1 + of_note));
    node->space->Erase(*node);
    --nodes_;
    if (parent != nullptr && --parent->dependants == 0) UpdatePools(*parent);
    node = parent;
  }
}

Segment& Inventory::Create(Node& node, size_t slot, Bytes size) {
  if (node.at(slot) == nullptr) {
    if (free_ids_.empty()) {
      free_ids_.push_back(static_cast<SegmentId>(segments_.size()));
      segments_.emplace_back();
    }
    Segment& segment = (*this)[free_ids_.back()];
    segment.node_ = &node;
    segment.id_ = free_ids_.back();
    segment.slot_ = slot;
    segment.stands_alone_ = node.space->RuleOf(slot) != HitRule::kEverySegment;
    free_ids_.pop_back();
    node.slots.resize(std::max(node.slots.size(), slot + 1));
    node.slots[slot] = &segment;
    ++node.segments;
  }
  Segment& segment = *node.at(slot);
  KVTIER_INVARIANT(segment.is<Nowhere>());
  segment.byte_count_ = size.count();
  return segment;
}

void Inventory::Move(Segment& segment, Residency to) {
  Node& node = segment.node();
  const bool reached_ssd = node.reaches_ssd();
  const bool was_on_ssd = segment.on_ssd();
  const bool was_in_ram = segment.in_ram();
  const GpuSet gpus = segment.gpus_;
  if (!segment.in_ram()) segment.delivered_ = false;
  Count(segment, false);
  segment.residency_ = std::move(to);
  if (!segment.stored()) {
    segment.pinned_ = false;
    segment.gpus_ = 0;
  }
  Count(segment, true);
  if (segment.in_ram() != was_in_ram || segment.on_ssd() != was_on_ssd) {
    observers_.on_position_change(node);
    const Digest& space = node.space->record.digest;
    if (!was_in_ram && !was_on_ssd) context_.departures.Forget(space, node.key());
    if (!segment.stored())
      context_.departures.Note(
          space, node.key(), node.space->outdated ? MissReason::kInvalidated : MissReason::kEvicted,
          context_.now);
  }
  if (node.reaches_ssd() != reached_ssd) ChangeSsdBranches(node.parent, !reached_ssd);
  // The policy ranks a RAM copy differently once it is, or stops being, the only one.
  if (segment.on_ssd() != was_on_ssd && (segment.pools_ & BitOf(Pool::kRam)) != 0) {
    policy_.Leave(Pool::kRam, segment.id_);
    segment.pools_ &= ~BitOf(Pool::kRam);
  }
  Settle(segment, gpus);
}

void Inventory::Count(const Segment& segment, bool add) {
  const auto count = [add]<typename Total>(bool applies, Total& total, Total amount) {
    if (applies) add ? total += amount : total -= amount;
  };
  if (!segment.stored()) return;
  const Bytes padded = Padded(segment.size());
  const Bytes on_ssd = SizeOnSsd(segment);
  Tenant& tenant = TenantOf(segment);
  const auto charge = add ? &Tenants::Add : &Tenants::Subtract;
  (context_.tenants.*charge)(tenant, Resource::kEntries, 1);
  (context_.tenants.*charge)(tenant, Resource::kSsd, on_ssd.count());
  count(segment.is<Queued, Writing>(), tenant.unwritten, padded);
  segment.node().space->Count([&](Series& totals) {
    count(true, totals.used[Tier::kGpu], padded * std::popcount(segment.gpus()));
    count(segment.in_ram(), totals.used[Tier::kRam], padded);
    count(segment.on_ssd(), totals.used[Tier::kSsd], on_ssd);
  });
  Namespace& space = *segment.node().space;
  count(true, space.stored_bytes, padded);
  count(segment.slot() == space.first_needed_slot(), space.stored_positions, uint64_t{1});
  count(true, unique_bytes_, segment.size());
  count(segment.pinned(), pinned_bytes_, padded);
  count(IsOnProbation(segment), probation_bytes_, padded);
  count(segment.in_ram(), context_.counters.tiers[Tier::kRam].segments, uint64_t{1});
  count(segment.on_ssd(), context_.counters.tiers[Tier::kSsd].segments, uint64_t{1});
  if (const std::optional<StoreId> store = segment.store()) {
    count(true, segment.node().ssd_segments, uint16_t{1});
    count(segment.on_ssd(), stores_[*store].segments, uint64_t{1});
    count(segment.pinned(), stores_[*store].pinned, padded);
  }
}

void Inventory::SetGpuCopy(Segment& segment, size_t pool, bool present) {
  const GpuSet bit = 1U << pool;
  Count(segment, false);
  const GpuSet before =
      std::exchange(segment.gpus_, present ? segment.gpus_ | bit : segment.gpus_ & ~bit);
  Count(segment, true);
  Settle(segment, before);
}

void Inventory::AddLease(Segment& segment) {
  ++segment.leases_;
  SetDelivered(segment, false);
}

void Inventory::RemoveLease(Segment& segment) {
  --segment.leases_;
  Settle(segment, segment.gpus_);
}

void Inventory::Lock(Segment& segment, Tier tier) {
  ++(tier == Tier::kGpu ? segment.gpu_locks_ : segment.locks_);
  Settle(segment, segment.gpus_);
}

void Inventory::Unlock(Segment& segment, Tier tier) {
  --(tier == Tier::kGpu ? segment.gpu_locks_ : segment.locks_);
  Settle(segment, segment.gpus_);
}

void Inventory::SetPinned(Segment& segment, bool pinned) {
  Count(segment, false);
  segment.pinned_ = pinned;
  Count(segment, true);
  Settle(segment, segment.gpus_);
}

void Inventory::SetDelivered(Segment& segment, bool delivered) {
  segment.delivered_ = delivered;
  Settle(segment, segment.gpus_);
}

void Inventory::NoteUse(Segment& segment, UnixTime time) {
  segment.last_use_ = time.count();
  std::optional<UnixTime>& of_space = segment.node().space->last_use;
  of_space = std::max(of_space.value_or(time), time);
  if (!segment.on_ssd() || segment.use_unsaved_) return;
  segment.use_unsaved_ = true;
  unsaved_uses_.push_back(segment.id_);
}

void Inventory::MarkNoteSaved(Segment& segment) {
  std::visit(
      [](auto& state) {
        if constexpr (requires { state.ssd; }) state.ssd.has_note = true;
      },
      segment.residency_);
}

void Inventory::ChangeSsdBranches(Node* node, bool added) {
  for (; node != nullptr; node = node->parent) {
    const bool reached = node->reaches_ssd();
    node->ssd_branches += added ? 1 : -1;
    UpdatePools(*node);
    if (node->reaches_ssd() == reached) return;
  }
}

void Inventory::Settle(Segment& segment, GpuSet before) {
  if ((before | segment.gpus_) != 0 || segment.gpu_locks_ > 0) observers_.on_gpu_change(segment);
  UpdatePools(segment);
  if (!segment.is<Nowhere>() || segment.in_use()) return;
  Node& node = segment.node();
  node.slots[segment.slot()] = nullptr;
  --node.segments;
  free_ids_.push_back(segment.id_);
  segment = Segment();
  Prune(&node);
}

void Inventory::UpdatePools(Segment& segment) { SetPools(segment, PoolsOf(segment)); }

void Inventory::SetPools(Segment& segment, unsigned pools) {
  unsigned changed = segment.pools_ ^ pools;
  segment.pools_ = pools;
  for (; changed != 0; changed &= changed - 1) {
    const auto pool = static_cast<Pool>(std::countr_zero(changed));
    if ((pools & BitOf(pool)) == 0) {
      policy_.Leave(pool, segment.id_);
    } else {
      policy_.Enter(pool, segment.id_, segment.on_ssd() ? segment.store() : std::nullopt);
    }
  }
}

void Inventory::UpdatePools(Node& node) {
  for (Segment* segment : node.slots) {
    if (segment != nullptr) UpdatePools(*segment);
  }
}

Segment* Inventory::Victim(Pool pool) {
  const std::optional<SegmentId> id = policy_.Victim(pool, {}, std::nullopt);
  return id ? &(*this)[*id] : nullptr;
}

}  // namespace kvtier::daemon
