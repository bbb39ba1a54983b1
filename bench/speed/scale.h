#pragma once

#include <string>

#include "absl/status/status.h"

namespace kvtier::bench {

struct ScaleOptions {
  std::string dir;
  uint64_t segments = 1'000'000;  // The largest of three sizes, a factor of ten apart.
  uint64_t churn_mib = 8192;
};

// Prints how start-up, memory, lookups and evictions grow with the number of segments, and the
// SSD's write amplification. Fails if memory passes its stated bound.
absl::Status MeasureScale(const ScaleOptions& options);

}  // namespace kvtier::bench
