#pragma once

#include <span>
#include <vector>

#include "daemon/cache/ssd/tier.h"

namespace kvtier::daemon {

// What a lookup and a publish both do with a chain, which is the list of a prompt's nodes: find it,
// link it, and count it as used.
class Chains {
 public:
  Chains(CoreContext& context, Inventory& inventory, SsdTier& ssd)
      : context_(context), inventory_(inventory), ssd_(ssd) {}

  // As Namespace::Find, if the keys pass CheckLinks. An index may be damaged, so a link that only
  // an index vouches for gives way to what the worker says.
  absl::StatusOr<std::vector<Node*>> Find(const Namespace& space, KeySpan keys);
  // Makes each node the parent of the next, where both exist. The chain must come from Find.
  void Link(const std::vector<Node*>& chain);
  // A request passed through these stored segments, in prompt order. Those that only RAM holds are
  // offered to the SSD.
  void Use(std::span<Segment* const> chain);

 private:
  CoreContext& context_;
  Inventory& inventory_;
  SsdTier& ssd_;
};

}  // namespace kvtier::daemon
