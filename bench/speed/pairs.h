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
  // A latency in milliseconds, or the rate in GB/s at which `prefix` moved.
  double FigureOf(const Sample& sample, Bytes prefix) const {
    return is_latency ? sample.seconds * 1e3
                      : static_cast<double>(prefix.count()) / sample.seconds / 1e9;
  }

  std::string name;
  Bytes segment;
  bool is_latency = false;  // The samples are latencies, not times for the whole prefix.
  bool is_cost = false;  // The ratio is of the times, not of the rates, so a higher one is worse.
  // Medians over the pairs, as is `ratio`. Only the ticks are sums, because they are coarse.
  Sample ours;
  Sample baseline;
  double ratio = 0;            // Ours to the baseline's.
  std::vector<double> ratios;  // Of each pair, ascending.
  std::string variant;  // Tells apart rows of one name and segment size, such as "64 workers".
  std::string note;
};

using Measurement = absl::FunctionRef<absl::StatusOr<Sample>()>;

// Fills in the figures of `row`. Runs the two back to back, `pairs` times, swapping their order
// each time so that drift in the machine's speed favours neither. A first pair warms both up and is
// not counted.
absl::Status Compare(Comparison& row, size_t pairs, Measurement ours, Measurement baseline);

// Times `count` calls, and gives that quantile of their times.
absl::StatusOr<Sample> TimeEach(size_t count, double quantile,
                                absl::FunctionRef<absl::Status()> call);

}  // namespace kvtier::bench
