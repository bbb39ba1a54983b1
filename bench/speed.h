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
  std::string only;  // "host", "gpu", or empty for all that the machine can do.
  // What the neighbour streams in each of its decode steps, and how many steps give one p99.
  Bytes weights = GiB(4);
  uint64_t steps = 300;
};

struct SpeedReport {
  absl::Status Add(std::string name, Bytes segment, Measurement ours, Measurement baseline);
  // By name, the worst over the segment sizes.
  std::map<std::string, double> Ratios() const;

  Bytes prefix;
  size_t pairs = 0;
  std::vector<Comparison> comparisons;
  std::string gpu;
  std::string not_measured;  // What and why.
};

// Starts daemons of its own and acts as their worker; docs/benchmarks.md gives the method.
absl::StatusOr<SpeedReport> MeasureSpeed(const SpeedOptions& options);

// Its GPU half.
absl::Status MeasureGpuSpeed(const std::string& runtime_dir, const SpeedOptions& options,
                             SpeedReport& report);

}  // namespace kvtier::bench
