#pragma once

#include <string>

#include "bench/harness/trace_flags.h"
#include "bench/simulate/generators.h"

namespace kvtier::bench {

// The arguments that say what a token costs. They override what a recorded trace says.
struct ModelFlags {
  void AddTo(Command& command);

  // The flags' costs, and the defaults for those that were not given.
  ModelCosts Usual() const;
  // Warns on standard error of each default that it has to assume.
  absl::StatusOr<Workload> Read(const TraceFlags& source) const;

  uint64_t bytes_per_token = 0;  // Zero if not given, in both.
  uint64_t prefill_us = 0;
};

// A line that gives the costs in use, and says which are assumed.
std::string CostsText(const Workload& workload);

}  // namespace kvtier::bench
