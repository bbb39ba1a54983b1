#include "daemon/cache/inventory.h"

#include "base/enum_array.h"

namespace kvtier::daemon {
namespace {

bool ReachesSsd(const Node& node) { return node.ssd_segments > 0 || node.ssd_branches > 0; }

bool MayLeave(const Segment& segment, Pool pool) {
  const Node& node = *segment.node;
  const bool in_ram = segment.ram == RamState::kPresent;
  const bool on_ssd = segment.ssd == SsdState::kPresent;
  const bool free_of_chain = node.space->RuleOf(segment.slot) != HitRule::kEverySegment;
  const bool may_vanish = free_of_chain || node.dependants == 0;
  switch (pool) {
    case Pool::kRam:
      return in_ram && segment.pins == 0 && segment.leases == 0 && (on_ssd || may_vanish);
    case Pool::kLeasedRam:
      return in_ram && segment.pins == 0 && segment.leases > 0 && on_ssd;
    case Pool::kSsd:
      return on_ssd && segment.leases == 0 && segment.ram != RamState::kReading &&
             (free_of_chain || node.ssd_branches == 0) && (in_ram || may_vanish);
    case Pool::kGpu:
      return segment.gpu == GpuState::kPresent && segment.gpu_pins == 0 && segment.leases == 0;
    case Pool::kStrandedRam:
      return in_ram && segment.ssd == SsdState::kAbsent && !free_of_chain && node.ssd_branches > 0;
  }
  return false;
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
  segment = {.node = &node, .id = free_ids_.back(), .slot = static_cast<uint16_t>(slot)};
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

void Inventory::ChangeSsdBranches(Node* node, bool added) {
  for (; node != nullptr; node = node->parent) {
    const bool reached = ReachesSsd(*node);
    node->ssd_branches += added ? 1 : -1;
    UpdatePools(*node);
    if (ReachesSsd(*node) == reached) return;
  }
}

void Inventory::Settle(Segment& segment) {
  if (std::exchange(segment.counted, segment.stored()) != segment.stored()) {
    unique_bytes_ =
        segment.stored() ? unique_bytes_ + segment.size() : unique_bytes_ - segment.size();
  }
  if (segment.gpu != GpuState::kAbsent && !segment.stored()) segment.gpu = GpuState::kLeaving;
  if (segment.gpu == GpuState::kLeaving && segment.gpu_pins == 0) {
    segment.gpu = GpuState::kAbsent;
    free_gpu_copy_(segment);
  }
  UpdatePools(segment);
  if (segment.ram != RamState::kAbsent || segment.ssd != SsdState::kAbsent || segment.leases > 0 ||
      segment.pins > 0 || segment.gpu_pins > 0)
    return;
  Node* node = std::exchange(segment.node, nullptr);
  node->slots[segment.slot] = nullptr;
  --node->segments;
  free_ids_.push_back(segment.id);
  Prune(node);
}

void Inventory::UpdatePools(Segment& segment) {
  for (size_t index = 0; index < kPoolCount; ++index) {
    const auto pool = static_cast<Pool>(index);
    const bool member = (segment.pools >> index & 1) != 0;
    if (member == MayLeave(segment, pool)) continue;
    segment.pools ^= 1U << index;
    member ? policy_.Leave(pool, segment.id) : policy_.Enter(pool, segment.id);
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
