#include "bench/speed/pairs.h"

#include <unistd.h>

#include <algorithm>

#include "base/errors.h"
#include "base/size_text.h"
#include "bench/harness/statistics.h"

namespace kvtier::bench {
namespace {

Sample MedianSample(const std::vector<Sample>& samples) {
  std::vector<double> seconds;
  std::vector<double> cpu_seconds;
  CpuTicks ticks;
  for (const Sample& sample : samples) {
    seconds.push_back(sample.seconds);
    cpu_seconds.push_back(sample.cpu_seconds);
    ticks += sample.ticks;
  }
  return {Median(seconds), Median(cpu_seconds), ticks};
}

}  // namespace

absl::StatusOr<Sample> TimeIt(const Process* daemon, absl::FunctionRef<absl::Status()> work) {
  const auto cpu_seconds = [&] {
    return Seconds(ProcessCpuTime()) + (daemon == nullptr ? 0 : Seconds(daemon->CpuTime()));
  };
  const CpuTicks ticks_before = CpuTicks::Now();
  const double cpu_before = cpu_seconds();
  const Time start = Clock::now();
  KVTIER_RETURN_IF_ERROR(work());
  return Sample{Seconds(Clock::now() - start), cpu_seconds() - cpu_before,
                CpuTicks::Now() - ticks_before};
}

absl::Status Compare(Comparison& row, size_t pairs, Measurement ours, Measurement baseline) {
  if (isatty(STDERR_FILENO) != 0)
    fmt::print(stderr, "measuring {} in segments of {}\n", row.name, FormatSize(row.segment));
  std::vector<Sample> our_samples;
  std::vector<Sample> baseline_samples;
  for (size_t pair = 0; pair <= pairs; ++pair) {
    KVTIER_RETURN_IF_ERROR(CheckInterrupt());
    const bool ours_first = pair % 2 == 0;
    KVTIER_ASSIGN_OR_RETURN(const Sample first, ours_first ? ours() : baseline());
    KVTIER_ASSIGN_OR_RETURN(const Sample second, ours_first ? baseline() : ours());
    if (pair == 0) continue;
    our_samples.push_back(ours_first ? first : second);
    baseline_samples.push_back(ours_first ? second : first);
    const double slowdown = our_samples.back().seconds / baseline_samples.back().seconds;
    row.ratios.push_back(row.is_cost ? slowdown : 1 / slowdown);
  }
  std::ranges::sort(row.ratios);
  row.ratio = Median(row.ratios);
  row.ours = MedianSample(our_samples);
  row.baseline = MedianSample(baseline_samples);
  return absl::OkStatus();
}

absl::StatusOr<Sample> TimeEach(size_t count, double quantile,
                                absl::FunctionRef<absl::Status()> call) {
  std::vector<double> seconds;
  while (seconds.size() < count) {
    const Time start = Clock::now();
    KVTIER_RETURN_IF_ERROR(call());
    seconds.push_back(Seconds(Clock::now() - start));
  }
  return Sample{Quantile(std::move(seconds), quantile)};
}

}  // namespace kvtier::bench
