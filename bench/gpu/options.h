#pragma once

#include <algorithm>

#include "kvtier/units.h"

namespace kvtier::bench {

struct GpuOptions {
  // The prefix of the checks, which is enough to go round a pipeline's staging areas.
  Bytes checked() const { return std::min(prefix, MiB(128)); }

  Bytes prefix = GiB(1);
  uint64_t pairs = 5;
  Bytes weights = GiB(4);  // The most that the neighbour streams in a decode step.
  uint64_t steps = 200;    // Decode steps for one p99.
};

}  // namespace kvtier::bench
