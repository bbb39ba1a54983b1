// Compares kvtier with a baseline by timing the two in pairs, one right after the other.
#pragma once

#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "bench/harness/cpu_ticks.h"
#include "bench/harness/process.h"

namespace kvtier::bench {

struct Sample {
  double seconds = 0;
  double cpu_seconds = 0;
  CpuTicks ticks;  // Of the whole machine meanwhile.
};

// The CPU time is this process's, plus the daemon's if there is one.
absl::StatusOr<Sample> TimeIt(const Process* daemon, absl::FunctionRef<absl::Status()> work);

struct Comparison {
  std::string name;
  Bytes segment;
  // Medians over the pairs, as is `ratio`. Only the ticks are sums, because they are coarse.
  Sample ours;
  Sample baseline;
  double ratio = 0;            // Of the rates: above 1, ours is faster.
  std::vector<double> ratios;  // Of each pair, ascending.
  bool is_cost = false;        // A higher ratio is worse.
  bool is_latency = false;     // The samples are latencies, not times for the whole prefix.
  std::string note;
};

using Measurement = absl::FunctionRef<absl::StatusOr<Sample>()>;

// Runs the two back to back, `pairs` times, swapping their order each time so that drift in the
// machine's speed favours neither. A first pair warms both up and is not counted.
absl::StatusOr<Comparison> Compare(std::string name, Bytes segment, size_t pairs, Measurement ours,
                                   Measurement baseline);

}  // namespace kvtier::bench
