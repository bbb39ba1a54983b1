#include "daemon/cache/tiers.h"

namespace kvtier::daemon {

void Tiers::Link(const std::vector<Node*>& chain) {
  for (size_t i = 1; i < chain.size(); ++i) {
    if (chain[i] == nullptr || chain[i]->parent != nullptr || chain[i - 1] == nullptr) continue;
    inventory.Link(*chain[i], *chain[i - 1]);
    ssd.NoteParent(*chain[i]);
  }
}

void Tiers::Use(std::span<Segment* const> chain) {
  std::vector<SegmentFacts> facts;
  facts.reserve(chain.size());
  for (const Segment* segment : chain) facts.push_back(FactsOf(*segment));
  policy->Use(facts);
  for (Segment* segment : chain) writes.Offer(*segment, Occasion::kUse);
}

bool Tiers::MakeRoomForEntry() {
  while (inventory.entries() >= context.config.max_entries) {
    if (!ssd.EvictOne(Tally::kEvictedEntryLimit) && !ram.EvictOne()) return false;
  }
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
  }
  Segment& segment = inventory.SegmentAt(*node, record.slot);
  segment.byte_count = record.size.count();
  segment.ssd_extents = record.extents;
  segment.checksum = record.checksum;
  segment.row = record.row;
  policy->Recovered(FactsOf(segment), record.parent);
  policy->Add(FactsOf(segment));
  inventory.SetSsdState(segment, SsdState::kPresent);
  inventory.Settle(segment);
  return true;
}

}  // namespace kvtier::daemon
