#include "daemon/cache/ssd_space.h"

#include <algorithm>
#include <utility>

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

Bytes RowCost(const Segment& segment) {
  return IndexCost(segment.node->key_size, segment.ssd_extents.size());
}

SegmentRecord RecordOf(const Segment& segment) {
  const Node& node = *segment.node;
  return {.row = segment.row,
          .space = node.space->record.row,
          .key = std::string(node.key()),
          .parent = std::string(node.parent == nullptr ? "" : node.parent->key()),
          .slot = segment.slot,
          .size = segment.size(),
          .checksum = segment.checksum,
          .extents = segment.ssd_extents,
          .pinned = segment.pinned};
}

// A namespace's first segment also pays for the namespace's record.
Bytes RecordCost(const Namespace& space) {
  return space.indexed_segments == 0 ? IndexCost(space.record) : Bytes(0);
}

}  // namespace

SsdSpace::SsdSpace(CoreContext& context, Inventory& inventory)
    : context_(context), inventory_(inventory), allocator_(context.config.ssd) {}

bool SsdSpace::Allocate(Segment& segment) {
  if (allocator_.free() < Padded(segment.size()) + excess()) return false;
  ExtentList extents = *allocator_.Allocate(segment.size());

  Namespace& space = *segment.node->space;
  const Bytes cost = IndexCost(segment.node->key_size, extents.size()) + RecordCost(space);
  if (index_used_ + cost > context_.config.index) {
    allocator_.Free(extents);
    return false;
  }
  index_used_ += cost;
  segment.ssd_extents = std::move(extents);
  context_.counters.tiers[Tier::kSsd].allocated += Padded(segment.size());
  if (space.indexed_segments++ == 0) {
    space.record.row = NamespaceRow{++last_row_};
    Order(space.record);
  }
  return true;
}

void SsdSpace::Deallocate(Segment& segment) {
  index_used_ -= RowCost(segment);
  allocator_.Free(std::exchange(segment.ssd_extents, {}));
  LeaveNamespace(*segment.node->space);
}

void SsdSpace::Trim(Segment& segment, Bytes unused) {
  const Bytes kept = TotalSize(segment.ssd_extents) - unused;
  index_used_ -= RowCost(segment);
  allocator_.Free(PartOf(segment.ssd_extents, kept, unused));
  segment.ssd_extents = PartOf(segment.ssd_extents, {}, kept);
  index_used_ += RowCost(segment);
}

void SsdSpace::LeaveNamespace(Namespace& space) {
  if (--space.indexed_segments == 0) Erase(space.record.row, {}, IndexCost(space.record));
}

void SsdSpace::List(Segment& segment) {
  Order(RecordOf(segment));
  ++context_.counters.tiers[Tier::kSsd].segments;
}

void SsdSpace::NoteParent(const Node& node) {
  for (const Segment* segment : node.slots) {
    if (segment != nullptr && segment->ssd == SsdState::kPresent)
      Order(SetParent{segment->row, std::string(node.parent->key())});
  }
}

void SsdSpace::NotePin(const Segment& segment) {
  Order(SetPin{segment.row, segment.slot, segment.pinned});
}

void SsdSpace::Drop(Segment& segment, Tally why) {
  context_.counters.Count(Tier::kSsd, why);
  if (why == Tally::kEvictedByOperator)
    context_.counters.removed_from_ssd += TotalSize(segment.ssd_extents);
  const Bytes cost = RowCost(segment);
  Erase(segment.row, std::exchange(segment.ssd_extents, {}), cost);
  LeaveNamespace(*segment.node->space);
  --context_.counters.tiers[Tier::kSsd].segments;
  segment.ssd_declined = true;
  inventory_.SetSsdState(segment, SsdState::kAbsent);
  inventory_.Settle(segment);
}

bool SsdSpace::EvictOne(Tally why) {
  Segment* victim = inventory_.Victim(Pool::kSsd);
  if (victim == nullptr) return false;
  context_.Log(Action::kEvict, Tier::kSsd, FactsOf(*victim),
               inventory_.policy().WhyVictim(Pool::kSsd, victim->id));
  Drop(*victim, why);
  return true;
}

bool SsdSpace::WillHave(Bytes data, Bytes index) const {
  return allocator_.free() + borrowed_bytes_ + erasing_data_ >= data + excess() &&
         index_used_ - erasing_index_ + index <= context_.config.index;
}

// The same share of the index as the headroom is of the data.
Bytes SsdSpace::IndexHeadroom() const {
  const CacheConfig& config = context_.config;
  return config.ssd_headroom == Bytes(0) ? Bytes(0)
                                         : config.index / (config.ssd / config.ssd_headroom);
}

void SsdSpace::EvictFor(Bytes data, Bytes index, Tally why) {
  while (!WillHave(data, index) && EvictOne(why)) {
  }
}

void SsdSpace::EvictAhead() {
  const Bytes headroom = context_.config.ssd_headroom;
  if (!WillHave(headroom, IndexHeadroom()))
    EvictFor(headroom * 2, IndexHeadroom() * 2, Tally::kEvictedAhead);
}

bool SsdSpace::HasSpare(Bytes data, uint64_t rows) const {
  return WillHave(data + context_.config.ssd_headroom * 3,
                  IndexCost(kMaxKeyBytes, 1) * rows + IndexHeadroom() * 3);
}

void SsdSpace::Order(IndexChange change) {
  if (!orders_changes_) return;
  ++changes_;
  context_.orders.emplace_back(ChangeIndex{std::move(change)});
}

void SsdSpace::Erase(IndexChange row, ExtentList extents, Bytes index_cost) {
  Order(std::move(row));
  erasing_data_ += TotalSize(extents);
  erasing_index_ += index_cost;
  erasures_.push_back({changes_, std::move(extents), index_cost});
}

void SsdSpace::HurryCommit() {
  if (orders_changes_ && std::exchange(hurried_, changes_) < changes_ && committed_ < changes_)
    context_.orders.emplace_back(CommitIndex{});
}

void SsdSpace::Committed(uint64_t changes) {
  committed_ = changes;
  for (; !erasures_.empty() && erasures_.front().change <= changes; erasures_.pop_front()) {
    const Erasure& erasure = erasures_.front();
    allocator_.Free(erasure.extents);
    erasing_data_ -= TotalSize(erasure.extents);
    index_used_ -= erasure.index_cost;
    erasing_index_ -= erasure.index_cost;
  }
}

Bytes SsdSpace::excess() const {
  const Bytes usable = allocator_.capacity() - retired_bytes_;
  return usable - std::min(usable, context_.config.ssd);
}

void SsdSpace::BeginResize() {
  resizing_ = true;
  const Bytes wanted = context_.config.ssd;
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

ExtentList SsdSpace::RetireExcess() {
  for (const Extent& taken : allocator_.AllocateHighest(std::min(excess(), allocator_.free()))) {
    const auto [kept, retired] = SplitAt(taken, can_punch_ ? Bytes(0) : context_.config.ssd);
    if (kept.size > Bytes(0)) allocator_.Free({kept});
    if (retired.size > Bytes(0)) retired_.push_back(retired);
    retired_bytes_ += retired.size;
  }
  std::ranges::sort(retired_, std::greater(), &Extent::offset);
  return retired_;
}

Bytes SsdSpace::solid_below() const {
  return std::min(context_.config.ssd,
                  retired_.empty() ? allocator_.capacity() : retired_.back().offset);
}

ExtentList SsdSpace::BorrowFreeSpace() {
  borrowed_bytes_ = allocator_.free();
  return allocator_.AllocateHighest(borrowed_bytes_);
}

void SsdSpace::Return(const ExtentList& borrowed) {
  allocator_.Free(borrowed);
  borrowed_bytes_ = {};
}

std::vector<SsdMove> SsdSpace::BeginMoves(size_t& next) {
  std::vector<SsdMove> batch;
  if (can_punch_ || excess() == Bytes(0)) return batch;
  for (Bytes total; next < inventory_.id_count() && total < kMostBytesMovedAtOnce &&
                    batch.size() < kMostMovesAtOnce;
       ++next) {
    const Segment& segment = inventory_[static_cast<SegmentId>(next)];
    if (segment.node == nullptr || segment.ssd != SsdState::kPresent) continue;
    ExtentList beyond;
    for (const Extent& extent : segment.ssd_extents) {
      if (extent.end() > context_.config.ssd)
        beyond.push_back(SplitAt(extent, context_.config.ssd).second);
    }
    if (beyond.empty() || TotalSize(beyond) > allocator_.free()) continue;
    total += TotalSize(beyond);
    batch.push_back({beyond, *allocator_.Allocate(TotalSize(beyond))});
    moves_.push_back({segment.id, segment.row, batch.back()});
  }
  return batch;
}

void SsdSpace::EndMoves(bool copied) {
  for (const Move& move : std::exchange(moves_, {})) {
    Segment& segment = inventory_[move.segment];
    // It may have been evicted meanwhile, and a read needs it where it is.
    const bool movable = segment.node != nullptr && segment.row == move.row &&
                         segment.ssd == SsdState::kPresent && segment.ram != RamState::kReading;
    if (movable && copied) {
      Relocate(segment, move.extents);
      continue;
    }
    allocator_.Free(move.extents.to);
    if (movable && !segment.pinned) Drop(segment, Tally::kEvictedByOperator);
  }
}

// The row keeps its id, and its old place is reused only once the new row is committed.
void SsdSpace::Relocate(Segment& segment, const SsdMove& move) {
  index_used_ -= RowCost(segment);
  const auto* from = move.from.begin();
  ExtentCursor to(move.to);
  for (Extent extent : std::exchange(segment.ssd_extents, {})) {
    const bool moved = from != move.from.end() && from->end() == extent.end();
    const Bytes tail = moved ? (from++)->size : Bytes(0);
    extent.size -= tail;
    if (extent.size > Bytes(0)) segment.ssd_extents.push_back(extent);
    to.Consume(tail, [&](Extent piece) { segment.ssd_extents.push_back(piece); });
  }
  index_used_ += RowCost(segment);
  Erase(RecordOf(segment), move.from, Bytes(0));
}

void SsdSpace::Forget(Segment& segment) {
  segment.ssd_extents = {};
  --segment.node->space->indexed_segments;
  --context_.counters.tiers[Tier::kSsd].segments;
  inventory_.SetSsdState(segment, SsdState::kAbsent);
  inventory_.Settle(segment);
}

void SsdSpace::Reset() {
  allocator_ = ExtentAllocator(context_.config.ssd);
  retired_.clear();
  erasures_.clear();
  index_used_ = retired_bytes_ = erasing_data_ = erasing_index_ = {};
  changes_ = hurried_ = committed_ = 0;
}

void SsdSpace::BeginRecovery(Bytes addresses, bool can_punch) {
  allocator_.Extend(addresses);
  can_punch_ = can_punch;
  orders_changes_ = true;
}

bool SsdSpace::Recover(const SegmentRecord& record, Namespace& space) {
  const Bytes cost = IndexCost(record.key.size(), record.extents.size()) + RecordCost(space);
  if (!allocator_.Reserve(record.extents)) return false;
  index_used_ += cost;
  ++space.indexed_segments;
  ++context_.counters.tiers[Tier::kSsd].segments;
  last_row_ =
      std::max({last_row_, static_cast<int64_t>(record.row), static_cast<int64_t>(record.space)});
  return true;
}

}  // namespace kvtier::daemon
