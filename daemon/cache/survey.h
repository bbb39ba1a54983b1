#pragma once

#include <vector>

#include "kvtier/units.h"

namespace kvtier::daemon {

// Which of a chain's segments the cache can serve, whether or not they add up to a hit.
struct Survey {
  // One for each segment that a position has. A replicated group's has the first shard that uses
  // it.
  struct Slot {
    uint32_t group = 0;
    uint32_t shard = 0;
  };

  // Zero for a segment that cannot be served.
  Bytes SizeAt(uint32_t position, uint32_t slot) const {
    return sizes[position * slots.size() + slot];
  }

  std::vector<Slot> slots;
  std::vector<Bytes> sizes;
};

}  // namespace kvtier::daemon
