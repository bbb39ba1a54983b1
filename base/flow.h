#pragma once

#include <cstdint>

#include "kvtier/units.h"

namespace kvtier {

// Whose work a transfer is, for queues that are fair between tenants.
struct Flow {
  uint16_t id = 0;
  uint16_t weight = 1;
};

// The daemon's own work, such as a test of a disk.
inline constexpr Flow kUpkeepFlow{UINT16_MAX};

// What a piece of queued work counts against its flow.
struct Charge {
  Flow flow;
  Bytes size;
};

}  // namespace kvtier
