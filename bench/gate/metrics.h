// The figures of one timed run.
#pragma once

#include <functional>
#include <span>
#include <string>

#include "bench/gate/samples.h"

namespace kvtier::bench::gate {

// Only what a user feels, a latency or a rate, has a better side and can be the primary metric.
enum class Better : uint8_t { kNeither, kLower, kHigher };

// A timed run that served all of its requests.
struct CompleteRun {
  const Batch& timed() const { return run.batches.back(); }

  const Plan& plan;
  const Cell& cell;
  const Run& run;
};

struct Metric {
  // Whether the run has enough requests or decode events for a verdict to rest on the value.
  bool HasSamples(const CompleteRun& run) const;

  std::string name;
  std::string label;
  std::string unit;
  std::function<double(const CompleteRun&)> value;  // NaN if there is none.
  Better better = Better::kNeither;
  uint64_t least_samples = 1;
  bool of_decode_events = false;
  // The engine's speed is part of the value, so in a modelled cell the value is modelled.
  bool times_engine = true;
};

// Latencies, rates and tokens are those of the timed requests; the rest includes the warm-up.
std::span<const Metric> Metrics();
const Metric& DecodeP99();
// Time by phase, in the engine and in the daemon.
std::span<const Metric> PhaseMetrics();

// Nothing if the run is missing, ended early or lacks requests.
std::optional<CompleteRun> FindComplete(const Samples& samples, size_t cell, Arm arm,
                                        uint64_t repeat);
// One for each of the arm's repeats, with NaN for a run that is not complete.
std::vector<double> ValuesOf(const Samples& samples, size_t cell, Arm arm, const Metric& metric);

}  // namespace kvtier::bench::gate
