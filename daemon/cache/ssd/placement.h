#pragma once

#include <vector>

#include "daemon/cache/ssd/store.h"

namespace kvtier::daemon {

// Chooses the store for each segment that goes to the SSD.
//
// A prompt is a hit only up to its first missing segment. If prompts were spread over all disks,
// one dead disk would cut nearly every prompt short. So a segment follows its parent, and all
// shards and groups of a position stay together. Prompts are spread instead: a new prompt goes to
// the store that has been given the fewest bytes. So does each further branch of a prefix that has
// two already, since that prefix is a system prompt or a document, and its branches are unrelated.
class StoreChooser {
 public:
  explicit StoreChooser(Stores& stores) : stores_(stores), placed_(stores.size()) {}

  // Prefers the stores that take writes now. Some store must be attached.
  Store& Choose(const Segment& segment);
  // The next store after `full` that takes writes, for a segment that `full` has no room for. The
  // segment's descendants overflow the same way, so a prompt larger than one store is kept too.
  Store* Overflow(const Store& full, const WriteQueue::Entry& entry);

 private:
  Store* StoreOfBranch(const Segment& segment) const;
  Store& LeastLoaded(Bytes size);

  Stores& stores_;
  std::vector<Bytes> placed_;
};

}  // namespace kvtier::daemon
