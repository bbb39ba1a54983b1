#include "daemon/cache/inventory.h"

#include <bit>

#include "base/enum_array.h"

namespace kvtier::daemon {
namespace {

bool ReachesSsd(const Node& node) { return node.ssd_segments > 0 || node.ssd_branches > 0; }

constexpr unsigned BitOf(Pool pool, bool set = true) { return set ? 1U << Index(pool) : 0; }

// One bit for each pool that the segment belongs in.
unsigned PoolsOf(const Segment& segment) {
  const Node& node = *segment.node;
  const bool in_ram = segment.ram == RamState::kPresent;
  const bool on_ssd = segment.ssd == SsdState::kPresent;
  const bool unwritten = in_ram && segment.ssd == SsdState::kAbsent;
  const bool leased = segment.leases > 0;
  const bool movable = in_ram && segment.locks == 0;
  const bool may_vanish = !segment.pinned && (segment.free_of_chain || node.dependants == 0);
  const bool leads_to_ssd = !segment.free_of_chain && node.ssd_branches > 0;
  return BitOf(Pool::kRam,
               movable && (leased ? on_ssd && segment.delivered : on_ssd || may_vanish)) |
         BitOf(Pool::kLeasedRam, movable && leased && on_ssd && !segment.delivered) |
         BitOf(Pool::kSsd, on_ssd && !leased && !segment.pinned &&
                               segment.ram != RamState::kReading && !leads_to_ssd &&
                               (in_ram || may_vanish)) |
         BitOf(Pool::kStrandedRam, unwritten && leads_to_ssd) |
         BitOf(Pool::kProbation, unwritten && segment.on_probation);
}

}  // namespace

Node& Inventory::AddNode(Namespace& space, std::string_view key) {
  ++nodes_;
  return space.Insert(key);
}

void Inventory::Link(Node& child, Node& parent) {
  child.parent = &parent;
  AddDependant(parent);
  if (ReachesSsd(child)) ChangeSsdBranches(&parent, true);
}

void Inventory::Unlink(Node& child) {
  Node& parent = *std::exchange(child.parent, nullptr);
  if (ReachesSsd(child)) ChangeSsdBranches(&parent, false);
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
    node->space->Erase(*node);
    --nodes_;
    if (parent != nullptr && --parent->dependants == 0) UpdatePools(*parent);
    node = parent;
  }
}

Segment& Inventory::SegmentAt(Node& node, size_t slot) {
  if (Segment* existing = node.at(slot)) return *existing;
  if (free_ids_.empty()) {
    free_ids_.push_back(static_cast<SegmentId>(segments_.size()));
    segments_.emplace_back();
  }
  Segment& segment = (*this)[free_ids_.back()];
  segment = Segment{.node = &node, .id = free_ids_.back(), .slot = static_cast<uint16_t>(slot)};
  segment.free_of_chain = node.space->RuleOf(slot) != HitRule::kEverySegment;
  free_ids_.pop_back();
  node.slots.resize(std::max(node.slots.size(), slot + 1));
  node.slots[slot] = &segment;
  ++node.segments;
  return segment;
}

void Inventory::SetSsdState(Segment& segment, SsdState state) {
  Node& node = *segment.node;
  const bool reached = ReachesSsd(node);
  if (segment.ssd != SsdState::kAbsent) --node.ssd_segments;
  if (state != SsdState::kAbsent) ++node.ssd_segments;
  segment.ssd = state;
  if (ReachesSsd(node) != reached) ChangeSsdBranches(node.parent, !reached);
}

void Inventory::SetPinned(Segment& segment, bool pinned) {
  if (segment.pinned == pinned) return;
  segment.pinned = pinned;
  pinned ? pinned_bytes_ += Padded(segment.size()) : pinned_bytes_ -= Padded(segment.size());
}

void Inventory::ChangeSsdBranches(Node* node, bool added) {
  for (; node != nullptr; node = node->parent) {
    const bool reached = ReachesSsd(*node);
    node->ssd_branches += added ? 1 : -1;
    UpdatePools(*node);
    if (ReachesSsd(*node) == reached) return;
  }
}

void Inventory::Settle(Segment& segment) {
  if (segment.counted != segment.stored()) {
    segment.counted = segment.stored();
    unique_bytes_ =
        segment.stored() ? unique_bytes_ + segment.size() : unique_bytes_ - segment.size();
  }
  if (!segment.stored()) SetPinned(segment, false);
  if (segment.gpus != 0 || segment.gpu_locks > 0) settle_gpu_copies_(segment);
  UpdatePools(segment);
  if (segment.ram != RamState::kAbsent || segment.ssd != SsdState::kAbsent || segment.leases > 0 ||
      segment.locks > 0 || segment.gpu_locks > 0)
    return;
  Node* node = std::exchange(segment.node, nullptr);
  node->slots[segment.slot] = nullptr;
  --node->segments;
  free_ids_.push_back(segment.id);
  Prune(node);
}

void Inventory::UpdatePools(Segment& segment) {
  const unsigned before = segment.pools;
  const unsigned after = PoolsOf(segment);
  const bool spare = segment.ssd == SsdState::kPresent;
  unsigned changed =
      (before ^ after) | (before & BitOf(Pool::kRam, spare != segment.pooled_as_spare));
  segment.pools = after;
  segment.pooled_as_spare = spare;
  if ((changed & BitOf(Pool::kProbation)) != 0) {
    const Bytes size = Padded(segment.size());
    (after & BitOf(Pool::kProbation)) != 0 ? probation_bytes_ += size : probation_bytes_ -= size;
  }
  for (; changed != 0; changed &= changed - 1) {
    const auto pool = static_cast<Pool>(std::countr_zero(changed));
    if ((before & BitOf(pool)) != 0) policy_.Leave(pool, segment.id);
    if ((after & BitOf(pool)) != 0)
      policy_.Enter(pool, segment.id, spare ? Copy::kSpare : Copy::kLast);
  }
}

void Inventory::UpdatePools(Node& node) {
  for (Segment* segment : node.slots) {
    if (segment != nullptr) UpdatePools(*segment);
  }
}

Segment& Inventory::operator[](SegmentId id) { return segments_[Index(id)]; }

Segment* Inventory::Victim(Pool pool) {
  const std::optional<SegmentId> id = policy_.Victim(pool);
  return id ? &(*this)[*id] : nullptr;
}

}  // namespace kvtier::daemon
