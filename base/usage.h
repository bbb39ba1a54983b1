// What is remembered of a segment's use across restarts. The policy makes it, and the index holds
// it.
#pragma once

#include <chrono>
#include <cstdint>

namespace kvtier {

// Since 1970.
using UnixTime = std::chrono::milliseconds;

struct Usage {
  UnixTime last_use{};  // Zero if unknown.
  uint64_t reuse = 0;   // What the policy has learned of the segment. Zero if nothing.

  bool operator==(const Usage&) const = default;
};

}  // namespace kvtier
