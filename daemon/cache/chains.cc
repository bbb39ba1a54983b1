#include "daemon/cache/chains.h"

#include "base/errors.h"

namespace kvtier::daemon {

absl::StatusOr<std::vector<Node*>> Chains::Find(const Namespace& space, KeySpan keys) {
  std::vector<Node*> chain = space.Find(keys);
  if (CheckLinks(keys, chain).ok()) return chain;
  for (size_t i = 0; i < keys.size(); ++i) {
    Node* node = space.Find(keys[i]);
    if (node != nullptr && node->link_unverified &&
        (i == 0 || node->parent->key() != keys[i - 1])) {
      node->link_unverified = false;
      inventory_.Unlink(*node);
    }
  }
  chain = space.Find(keys);
  KVTIER_RETURN_IF_ERROR(CheckLinks(keys, chain));
  return chain;
}

void Chains::Link(const std::vector<Node*>& chain) {
  for (size_t i = 1; i < chain.size(); ++i) {
    if (chain[i] == nullptr || chain[i - 1] == nullptr) continue;
    chain[i]->link_unverified = false;
    if (chain[i]->parent != nullptr) continue;
    inventory_.Link(*chain[i], *chain[i - 1]);
    ssd_.NoteParent(*chain[i]);
  }
}

void Chains::Use(std::span<Segment* const> chain) {
  std::vector<SegmentFacts> facts;
  facts.reserve(chain.size());
  for (const Segment* segment : chain) facts.push_back(FactsOf(*segment));
  inventory_.policy().Use(facts);
  for (Segment* segment : chain) {
    inventory_.NoteUse(*segment, context_.unix_time());
    ssd_.Offer(*segment, Occasion::kUse);
  }
}

}  // namespace kvtier::daemon
