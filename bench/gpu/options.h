#pragma once

#include <algorithm>

#include "kvtier/units.h"

namespace kvtier::bench {

struct GpuOptions {
  // The size of the prompt in the checks. 128 MiB is enough to make a transfer reuse its staging
  // areas.
  Bytes checked() const { return std::min(prefix, MiB(128)); }

  Bytes prefix = GiB(1);
  uint64_t pairs = 5;
  Bytes weights = GiB(4);  // The most bytes that one modelled decode step reads.
  uint64_t steps = 200;    // Decode steps for one p99.
};

}  // namespace kvtier::bench
