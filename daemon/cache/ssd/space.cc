#include "daemon/cache/ssd/space.h"

#include <algorithm>
#include <utility>

#include "base/errors.h"
#include "daemon/cache/victims.h"

namespace kvtier::daemon {
namespace {

// Between two commits.
constexpr Bytes kMostBytesMovedAtOnce = MiB(64);
constexpr size_t kMostMovesAtOnce = 2048;

// The part of `extent` below the address, and the rest. Either may be empty.
std::pair<Extent, Extent> SplitAt(Extent extent, Bytes address) {
  const Bytes at = std::clamp(address, extent.offset, extent.end());
  return {{extent.offset, at - extent.offset}, {at, extent.end() - at}};
}

// A position's note lies in the row of one of its segments.
Note NoteFor(const Segment& segment) {
  const Namespace& space = *segment.node().space;
  return segment.slot() == space.first_needed_slot() ? space.NoteOf(segment.node()) : nullptr;
}

Bytes RowCost(const Segment& segment, const SsdCopy& copy) {
  return IndexCost(segment.node().key_size, copy.extents.size()) +
         (copy.has_note ? NoteCost(NoteFor(segment)->size()) : Bytes(0));
}

}  // namespace

StoreSpace::StoreSpace(CoreContext& context, Inventory& inventory, StoreId store)
    : context_(context),
      inventory_(inventory),
      store_(store),
      size_(context.config.stores[store]),
      allocator_(size_.data) {}

std::optional<SsdCopy> StoreSpace::Allocate(const Segment& segment) {
  if (allocator_.free() < Padded(segment.size()) + excess()) return std::nullopt;
  SsdCopy copy{.extents = *allocator_.Allocate(segment.size()),
               .store = store_,
               .has_note = NoteFor(segment) != nullptr};

  const Namespace& space = *segment.node().space;
  const Bytes of_namespace = namespaces_.contains(&space) ? Bytes(0) : IndexCost(space.record);
  if (index_used_ + RowCost(segment, copy) + of_namespace > size_.index) {
    allocator_.Free(copy.extents);
    return std::nullopt;
  }
  index_used_ += RowCost(segment, copy);
  context_.counters.tiers[Tier::kSsd].allocated += Padded(segment.size());
  if (ListedNamespace& listed = namespaces_[&space]; listed.segments++ == 0) {
    listed.row = NamespaceRow{++last_row_};
    WriteRow(space, listed);
  }
  ++running_writes_;
  copy.row = SegmentRow{++last_row_};
  return copy;
}

void StoreSpace::Deallocate(const Segment& segment, const SsdCopy& copy) {
  --running_writes_;
  index_used_ -= RowCost(segment, copy);
  allocator_.Free(copy.extents);
  LeaveNamespace(*segment.node().space);
}

void StoreSpace::WriteRow(const Namespace& space, ListedNamespace& listed) {
  NamespaceRecord record = space.record;
  record.row = listed.row;
  index_used_ -= std::exchange(listed.cost, IndexCost(record));
  index_used_ += listed.cost;
  Update(std::move(record));
}

void StoreSpace::SaveNote(Segment& segment) {
  const Note note = NoteFor(segment);
  if (note == nullptr || segment.ssd().has_note ||
      index_used_ + NoteCost(note->size()) > size_.index)
    return;
  index_used_ += NoteCost(note->size());
  Update(SetNote{segment.ssd().row, *note});
  Inventory::MarkNoteSaved(segment);
}

void StoreSpace::CompleteRow(const Namespace& space) {
  const auto found = namespaces_.find(&space);
  if (found != namespaces_.end() && found->second.cost < IndexCost(space.record))
    WriteRow(space, found->second);
}

void StoreSpace::CompleteRows() {
  for (const auto& [space, listed] : namespaces_) CompleteRow(*space);
}

bool StoreSpace::HoldsOutdated() const {
  return std::ranges::any_of(namespaces_, [](const auto& entry) { return entry.first->outdated; });
}

void StoreSpace::LeaveNamespace(const Namespace& space) {
  const auto found = namespaces_.find(&space);
  if (--found->second.segments > 0) return;
  Erase(found->second.row, {}, found->second.cost);
  namespaces_.erase(found);
}

void StoreSpace::List(Segment& segment, SsdCopy copy, Bytes unused) {
  --running_writes_;
  if (unused > Bytes(0)) {
    const Bytes kept = TotalSize(copy.extents) - unused;
    index_used_ -= RowCost(segment, copy);
    allocator_.Free(PartOf(copy.extents, kept, unused));
    copy.extents = PartOf(copy.extents, {}, kept);
    index_used_ += RowCost(segment, copy);
  }
  const Node& node = segment.node();
  Update(SegmentRecord{.row = copy.row,
                       .space = namespaces_.at(node.space).row,
                       .key = std::string(node.key()),
                       .parent = std::string(node.parent == nullptr ? "" : node.parent->key()),
                       .slot = static_cast<uint32_t>(segment.slot()),
                       .size = segment.size(),
                       .checksum = copy.checksum,
                       .extents = copy.extents,
                       .pinned = segment.pinned(),
                       .usage = {segment.last_use(), inventory_.policy().ReuseOf(FactsOf(segment))},
                       .note = copy.has_note ? *NoteFor(segment) : ""});
  inventory_.Move(segment, RamAndSsd{segment.ram(), std::move(copy)});
  SaveNote(segment);  // It may have come during the write.
}

void StoreSpace::Drop(Segment& segment, Tally why) {
  const SsdCopy& copy = segment.ssd();
  context_.counters.Count(Tier::kSsd, why);
  if (why == Tally::kEvictedByOperator)
    context_.counters.removed_from_ssd += TotalSize(copy.extents);
  Erase(SegmentRow{copy.row}, copy.extents, RowCost(segment, copy));
  RemoveCopy(segment, WriteVerdict::kDeclined);
}

void StoreSpace::Forget(Segment& segment) { RemoveCopy(segment, WriteVerdict::kNone); }

void StoreSpace::RemoveCopy(Segment& segment, WriteVerdict verdict) {
  KVTIER_INVARIANT(!segment.is<Reading>());
  LeaveNamespace(*segment.node().space);
  inventory_.Move(segment,
                  segment.in_ram() ? Residency(RamOnly{segment.ram(), verdict}) : Nowhere{});
}

void StoreSpace::Evict(Segment& victim, Tally why) {
  context_.Log(Action::kEvict, Tier::kSsd, FactsOf(victim),
               inventory_.policy().WhyVictim(Pool::kSsd, victim.id()));
  Drop(victim, why);
}

bool StoreSpace::EvictOne(const Need& need, Tally why) {
  Segment* victim = Victims(context_.tenants, inventory_, Pool::kSsd, store_).For(need).segment;
  if (victim != nullptr) Evict(*victim, why);
  return victim != nullptr;
}

bool StoreSpace::WillHaveData(Bytes data) const {
  return allocator_.free() + borrowed_bytes_ + erasing_data_ >= data + excess();
}

bool StoreSpace::WillHave(Bytes data, Bytes index) const {
  return WillHaveData(data) && index_used_ - erasing_index_ + index <= size_.index;
}

// The same share of the index as the headroom is of the data.
Bytes StoreSpace::IndexHeadroom() const {
  return size_.headroom == Bytes(0) ? Bytes(0) : size_.index / (size_.data / size_.headroom);
}

void StoreSpace::EvictFor(Tenant& tenant, Bytes at_once, Bytes data, Bytes index, Tally why) {
  const Victims victims(context_.tenants, inventory_, Pool::kSsd, store_);
  // Other tenants' writes would fill what the tenant frees beyond its need, so it frees little.
  const uint64_t own = tenant.used[Resource::kSsd];
  const uint64_t own_kept = context_.tenants.HasRival(tenant)
                                ? std::max(own / 8 * 7, tenant.ReserveOf(Resource::kSsd))
                                : 0;
  while (!WillHave(data, index)) {
    const auto [victim, passed_over, worth_a_wait] = victims.For(
        WillHaveData(data) ? Need{tenant, Resource::kEntries, 1}
                           : Need{tenant, Resource::kSsd, std::max(at_once, kPageSize).count(),
                                  (allocator_.free() + erasing_data_).count()});
    if (victim == nullptr) return;
    const bool has_enough =
        WillHave(at_once, at_once == Bytes(0) ? Bytes(0) : IndexCost(kMaxKeyBytes, 1));
    if (&TenantOf(*victim) == &tenant && has_enough &&
        (passed_over ||
         tenant.used[Resource::kSsd] < own_kept + TotalSize(victim->ssd().extents).count()))
      return;
    Evict(*victim, why);
  }
}

void StoreSpace::EvictAhead(Tenant& writer) {
  const Bytes headroom = size_.headroom;
  if (!WillHave(headroom, IndexHeadroom()))
    EvictFor(writer, Bytes(0), headroom * 2, IndexHeadroom() * 2, Tally::kEvictedAhead);
}

bool StoreSpace::HasRoomFor(Bytes data, uint64_t rows) const {
  return WillHave(data + size_.headroom * 3,
                  IndexCost(kMaxKeyBytes, 1) * rows + IndexHeadroom() * 3);
}

void StoreSpace::Update(IndexChange change) {
  if (!orders_changes_) return;
  ++changes_;
  if (std::holds_alternative<SegmentRecord>(change) || std::holds_alternative<SetPin>(change))
    last_addition_ = changes_;
  context_.Tell(store_, ChangeIndex{std::move(change)});
}

void StoreSpace::Erase(IndexChange change, ExtentList extents, Bytes index_cost) {
  Update(std::move(change));
  erasing_data_ += TotalSize(extents);
  erasing_index_ += index_cost;
  erasures_.push_back({changes_, std::move(extents), index_cost});
}

void StoreSpace::HurryCommit() {
  if (orders_changes_ && std::exchange(hurried_, changes_) < changes_ && committed_ < changes_)
    context_.Tell(store_, CommitIndex{});
}

void StoreSpace::Committed(uint64_t changes) {
  committed_ = changes;
  for (; !erasures_.empty() && erasures_.front().change <= changes; erasures_.pop_front()) {
    const Erasure& erasure = erasures_.front();
    allocator_.Free(erasure.extents);
    erasing_data_ -= TotalSize(erasure.extents);
    index_used_ -= erasure.index_cost;
    erasing_index_ -= erasure.index_cost;
  }
}

Bytes StoreSpace::excess() const {
  const Bytes usable = allocator_.capacity() - retired_bytes_;
  return usable - std::min(usable, size_.data);
}

void StoreSpace::BeginResize() {
  resizing_ = true;
  const Bytes wanted = size_.data;
  allocator_.Extend(wanted);
  while (!retired_.empty()) {
    Extent& lowest = retired_.back();
    const Bytes have = can_punch_ ? allocator_.capacity() - retired_bytes_ : lowest.offset;
    if (have >= wanted) return;
    const Extent back{lowest.offset, std::min(lowest.size, wanted - have)};
    allocator_.Free({back});
    retired_bytes_ -= back.size;
    lowest = {back.end(), lowest.size - back.size};
    if (lowest.size == Bytes(0)) retired_.pop_back();
  }
}

ExtentList StoreSpace::RetireExcess() {
  for (const Extent& taken : allocator_.AllocateHighest(std::min(excess(), allocator_.free()))) {
    const auto [kept, retired] = SplitAt(taken, can_punch_ ? Bytes(0) : size_.data);
    if (kept.size > Bytes(0)) allocator_.Free({kept});
    if (retired.size > Bytes(0)) retired_.push_back(retired);
    retired_bytes_ += retired.size;
  }
  std::ranges::sort(retired_, std::greater(), &Extent::offset);
  return retired_;
}

Bytes StoreSpace::solid_below() const {
  return std::min(size_.data, retired_.empty() ? allocator_.capacity() : retired_.back().offset);
}

ExtentList StoreSpace::BorrowFreeSpace() {
  borrowed_bytes_ = allocator_.free();
  return allocator_.AllocateHighest(borrowed_bytes_);
}

void StoreSpace::Return(const ExtentList& borrowed) {
  allocator_.Free(borrowed);
  borrowed_bytes_ = {};
}

std::vector<SsdMove> StoreSpace::BeginMoves(size_t& next) {
  std::vector<SsdMove> batch;
  if (can_punch_ || excess() == Bytes(0)) return batch;
  for (Bytes total; next < inventory_.id_count() && total < kMostBytesMovedAtOnce &&
                    batch.size() < kMostMovesAtOnce;
       ++next) {
    const Segment* segment = inventory_.Find(next);
    if (segment == nullptr || !segment->on_ssd() || segment->store() != store_) continue;
    ExtentList beyond;
    for (const Extent& extent : segment->ssd().extents) {
      if (extent.end() > size_.data) beyond.push_back(SplitAt(extent, size_.data).second);
    }
    if (beyond.empty() || TotalSize(beyond) > allocator_.free()) continue;
    total += TotalSize(beyond);
    batch.push_back({beyond, *allocator_.Allocate(TotalSize(beyond))});
    moves_.push_back({segment->id(), segment->ssd().row, batch.back()});
  }
  return batch;
}

void StoreSpace::EndMoves(bool copied) {
  for (const Move& move : std::exchange(moves_, {})) {
    Segment& segment = inventory_[move.segment];
    // It may have been evicted meanwhile, and a read needs it where it is.
    const bool movable = segment.is<RamAndSsd, SsdOnly>() && segment.store() == store_ &&
                         segment.ssd().row == move.row;
    if (movable && copied) {
      Relocate(segment, move.extents);
      continue;
    }
    allocator_.Free(move.extents.to);
    if (movable && !segment.pinned()) Drop(segment, Tally::kEvictedByOperator);
  }
}

// The row keeps its id, and its old place is reused only once the new row is committed.
void StoreSpace::Relocate(Segment& segment, const SsdMove& move) {
  SsdCopy copy = segment.ssd();
  index_used_ -= RowCost(segment, copy);
  const auto* from = move.from.begin();
  ExtentCursor to(move.to);
  for (Extent extent : std::exchange(copy.extents, {})) {
    const bool moved = from != move.from.end() && from->end() == extent.end();
    const Bytes tail = moved ? (from++)->size : Bytes(0);
    extent.size -= tail;
    if (extent.size > Bytes(0)) copy.extents.push_back(extent);
    to.Consume(tail, [&](Extent piece) { copy.extents.push_back(piece); });
  }
  index_used_ += RowCost(segment, copy);
  Erase(SetExtents{copy.row, copy.extents}, move.from, Bytes(0));
  inventory_.Move(segment,
                  segment.in_ram() ? Residency(RamAndSsd{segment.ram(), copy}) : SsdOnly{copy});
}

void StoreSpace::Reset() {
  allocator_ = ExtentAllocator(size_.data);
  retired_.clear();
  erasures_.clear();
  index_used_ = retired_bytes_ = erasing_data_ = erasing_index_ = {};
  changes_ = last_addition_ = hurried_ = committed_ = 0;
}

void StoreSpace::BeginRecovery(Bytes addresses, bool can_punch) {
  allocator_.Extend(addresses);
  can_punch_ = can_punch;
  orders_changes_ = true;
}

bool StoreSpace::Recover(const SegmentRecord& record, const Namespace& space, const Note& note,
                         const NamespaceRecord& listed_as) {
  const auto found = namespaces_.find(&space);
  if ((found != namespaces_.end() && found->second.row != listed_as.row) ||
      !allocator_.Reserve(record.extents))
    return false;
  if (ListedNamespace& listed = namespaces_[&space]; listed.segments++ == 0) {
    listed = {listed_as.row, IndexCost(listed_as), 1};
    index_used_ += listed.cost;
    // Requests go on during the scan, and may have dropped the row with its only segment so far.
    if (changes_ > 0) WriteRow(space, listed);
  }
  index_used_ += IndexCost(record.key.size(), record.extents.size()) +
                 (note == nullptr ? Bytes(0) : NoteCost(note->size()));
  last_row_ =
      std::max({last_row_, static_cast<int64_t>(record.row), static_cast<int64_t>(record.space)});
  return true;
}

}  // namespace kvtier::daemon
