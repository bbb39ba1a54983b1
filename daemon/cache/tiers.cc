#include "daemon/cache/tiers.h"

#include <algorithm>

#include "base/errors.h"

namespace kvtier::daemon {
namespace {

bool IsIdle(const Segment* segment) {
  return segment == nullptr || (segment->leases + segment->locks == 0 && !segment->pinned);
}

bool HasSsdCopy(const Node& node) {
  return std::ranges::any_of(node.slots, [](const Segment* segment) {
    return segment != nullptr && segment->ssd == SsdState::kPresent;
  });
}

// The segments from a tip up to the first fork or SSD copy, if they are all in RAM and idle, and an
// idle SSD copy lies above them.
std::vector<Segment*> TipBelowSsd(const Node& tip) {
  std::vector<Segment*> below;
  bool forked = false;
  const Node* node = &tip;
  for (; node != nullptr && !HasSsdCopy(*node); node = node->parent) {
    forked = forked || node->dependants > (node == &tip ? 0 : 1);
    if (forked && below.empty()) return {};
    for (Segment* segment : node->slots) {
      if (segment == nullptr || forked) continue;
      if (!IsIdle(segment) || segment->ram != RamState::kPresent) return {};
      below.push_back(segment);
    }
  }
  return node != nullptr && std::ranges::all_of(node->slots, IsIdle) ? below
                                                                     : std::vector<Segment*>();
}

}  // namespace

absl::StatusOr<std::vector<Node*>> Tiers::FindChain(const Namespace& space, KeySpan keys) {
  std::vector<Node*> chain = space.Find(keys);
  if (CheckLinks(keys, chain).ok()) return chain;
  for (size_t i = 0; i < keys.size(); ++i) {
    Node* node = space.Find(keys[i]);
    if (node != nullptr && node->link_unverified &&
        (i == 0 || node->parent->key() != keys[i - 1])) {
      node->link_unverified = false;
      inventory.Unlink(*node);
    }
  }
  chain = space.Find(keys);
  KVTIER_RETURN_IF_ERROR(CheckLinks(keys, chain));
  return chain;
}

void Tiers::Link(const std::vector<Node*>& chain) {
  for (size_t i = 1; i < chain.size(); ++i) {
    if (chain[i] == nullptr || chain[i - 1] == nullptr) continue;
    chain[i]->link_unverified = false;
    if (chain[i]->parent != nullptr) continue;
    inventory.Link(*chain[i], *chain[i - 1]);
    ssd.NoteParent(*chain[i]);
  }
}

void Tiers::Use(std::span<Segment* const> chain) {
  std::vector<SegmentFacts> facts;
  facts.reserve(chain.size());
  for (const Segment* segment : chain) facts.push_back(FactsOf(*segment));
  policy->Use(facts);
  for (Segment* segment : chain) {
    segment->last_use = WholeSeconds(context.now);
    writes.Offer(*segment, Occasion::kUse);
  }
}

bool Tiers::MakeRoomForEntry() {
  while (inventory.entries() >= context.config.max_entries) {
    if (!ssd.EvictOne(Tally::kEvictedEntryLimit) && !ram.EvictOne(Tally::kEvictedEntryLimit))
      return false;
  }
  return true;
}

bool Tiers::ShrinkSsd() {
  for (size_t unseen = inventory.id_count(); !ssd.EvictOne(Tally::kEvictedByOperator);) {
    std::vector<Segment*> tip;
    for (; tip.empty() && unseen > 0; --unseen) {
      const Segment& next = inventory[static_cast<SegmentId>(next_tip++ % inventory.id_count())];
      if (next.ram == RamState::kPresent && next.ssd != SsdState::kPresent)
        tip = TipBelowSsd(*next.node);
    }
    if (tip.empty()) return false;
    unseen = inventory.id_count();
    for (Segment* segment : tip) {
      context.counters.Count(Tier::kRam, Tally::kEvictedByOperator);
      ram.Vacate(*segment);
    }
  }
  return true;
}

Bytes Tiers::PinLimit() const {
  return (context.config.ssd > Bytes(0) ? context.config.ssd : context.config.ram) / 2;
}

bool Tiers::SetPinned(Segment& segment, bool pinned) {
  if (pinned && inventory.pinned_bytes() + Padded(segment.size()) > PinLimit()) return false;
  // It could not leave RAM until the SSD is back.
  if (pinned && segment.ssd != SsdState::kPresent && !health.takes_writes()) return false;
  inventory.SetPinned(segment, pinned);
  if (segment.ssd == SsdState::kPresent) ssd.NotePin(segment);
  if (pinned) writes.Offer(segment, Occasion::kUse);
  inventory.Settle(segment);
  return true;
}

bool Tiers::Recover(Namespace& space, const SegmentRecord& record) {
  Node* node = space.Find(record.key);
  if (record.slot >= space.slot_count() || Padded(record.size) > ram.capacity() ||
      (node != nullptr && node->at(record.slot) != nullptr) ||
      inventory.entries() >= context.config.max_entries || !ssd.Recover(record, space)) {
    return false;
  }
  if (node == nullptr) node = &inventory.AddNode(space, record.key);
  if (node->parent == nullptr && !record.parent.empty() && record.parent != record.key) {
    Node* parent = space.Find(record.parent);
    if (parent == nullptr) parent = &inventory.AddNode(space, record.parent);
    if (node->dependants == 0 || &RootOf(*parent) != node) inventory.Link(*node, *parent);
    node->link_unverified = node->parent != nullptr;
  }
  Segment& segment = inventory.SegmentAt(*node, record.slot);
  segment.byte_count = record.size.count();
  segment.ssd_extents = record.extents;
  segment.checksum = record.checksum;
  segment.row = record.row;
  segment.unverified = true;
  segment.last_use = WholeSeconds(context.now);
  inventory.SetPinned(
      segment, record.pinned && inventory.pinned_bytes() + Padded(record.size) <= PinLimit());
  if (record.pinned && !segment.pinned) ssd.NotePin(segment);
  policy->Recovered(FactsOf(segment), record.parent);
  policy->Add(FactsOf(segment));
  inventory.SetSsdState(segment, SsdState::kPresent);
  inventory.Settle(segment);
  return true;
}

}  // namespace kvtier::daemon
