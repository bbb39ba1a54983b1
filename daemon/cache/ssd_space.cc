#include "daemon/cache/ssd_space.h"

#include <algorithm>
#include <utility>

namespace kvtier::daemon {
namespace {

Bytes RowCost(const Segment& segment) {
  return IndexCost(segment.node->key_size, segment.ssd_extents.size());
}

// A namespace's first segment also pays for the namespace's record.
Bytes RecordCost(const Namespace& space) {
  return space.indexed_segments == 0 ? IndexCost(space.record) : Bytes(0);
}

}  // namespace

SsdSpace::SsdSpace(CoreContext& context, Inventory& inventory)
    : context_(context),
      inventory_(inventory),
      allocator_(context.config.ssd),
      index_free_(context.config.index) {}

bool SsdSpace::Allocate(Segment& segment) {
  std::optional<ExtentList> extents = allocator_.Allocate(segment.size());
  if (!extents) return false;
  Namespace& space = *segment.node->space;
  const Bytes cost = IndexCost(segment.node->key_size, extents->size()) + RecordCost(space);
  if (cost > index_free_) {
    allocator_.Free(*extents);
    return false;
  }
  index_free_ -= cost;
  segment.ssd_extents = *std::move(extents);
  context_.counters.tiers[Tier::kSsd].allocated += Padded(segment.size());
  if (space.indexed_segments++ == 0) {
    space.record.row = NamespaceRow{++last_row_};
    Order(space.record);
  }
  return true;
}

void SsdSpace::Deallocate(Segment& segment) {
  index_free_ += RowCost(segment);
  allocator_.Free(std::exchange(segment.ssd_extents, {}));
  LeaveNamespace(*segment.node->space);
}

void SsdSpace::LeaveNamespace(Namespace& space) {
  if (--space.indexed_segments == 0) Erase(space.record.row, {}, IndexCost(space.record));
}

void SsdSpace::List(Segment& segment) {
  const Node& node = *segment.node;
  Order(SegmentRecord{segment.row, node.space->record.row, std::string(node.key()),
                      std::string(node.parent == nullptr ? "" : node.parent->key()), segment.slot,
                      segment.size(), segment.checksum, segment.ssd_extents});
  ++context_.counters.tiers[Tier::kSsd].segments;
}

void SsdSpace::NoteParent(const Node& node) {
  for (const Segment* segment : node.slots) {
    if (segment != nullptr && segment->ssd == SsdState::kPresent)
      Order(SetParent{segment->row, std::string(node.parent->key())});
  }
}

void SsdSpace::Drop(Segment& segment, Tally why) {
  context_.counters.Count(Tier::kSsd, why);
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
  return allocator_.free() + erasing_data_ >= data && index_free_ + erasing_index_ >= index;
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
  if (std::exchange(hurried_, changes_) < changes_ && committed_ < changes_)
    context_.orders.emplace_back(CommitIndex{});
}

void SsdSpace::Committed(uint64_t changes) {
  committed_ = changes;
  for (; !erasures_.empty() && erasures_.front().change <= changes; erasures_.pop_front()) {
    const Erasure& erasure = erasures_.front();
    allocator_.Free(erasure.extents);
    erasing_data_ -= TotalSize(erasure.extents);
    index_free_ += erasure.index_cost;
    erasing_index_ -= erasure.index_cost;
  }
}

bool SsdSpace::Recover(const SegmentRecord& record, Namespace& space) {
  const Bytes cost = IndexCost(record.key.size(), record.extents.size()) + RecordCost(space);
  if (cost > index_free_ || !allocator_.Reserve(record.extents)) return false;
  index_free_ -= cost;
  ++space.indexed_segments;
  ++context_.counters.tiers[Tier::kSsd].segments;
  last_row_ =
      std::max({last_row_, static_cast<int64_t>(record.row), static_cast<int64_t>(record.space)});
  return true;
}

}  // namespace kvtier::daemon
