#pragma once

#include <map>
#include <string>
#include <vector>

#include "bench/speed_pairs.h"

namespace kvtier::bench {

struct SpeedOptions {
  std::string dir;  // On the disk to measure; empty for TempDir's default.
  Bytes prefix = GiB(1);
  uint64_t pairs = 9;
};

struct SpeedReport {
  // By name, the lowest over the segment sizes.
  std::map<std::string, double> Ratios() const;

  Bytes prefix;
  size_t pairs = 0;
  std::vector<Comparison> comparisons;
};

// Starts daemons of its own and acts as their worker; docs/benchmarks.md gives the method.
absl::StatusOr<SpeedReport> MeasureSpeed(const SpeedOptions& options);

}  // namespace kvtier::bench
