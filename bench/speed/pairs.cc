#include "bench/speed/pairs.h"

#include <unistd.h>

#include <algorithm>

#include "base/errors.h"
#include "base/size_text.h"

namespace kvtier::bench {
namespace {

double Median(std::vector<double> values) {
  std::sort(values.begin(), values.end());
  return (values[values.size() / 2] + values[(values.size() - 1) / 2]) / 2;
}

Sample Median(const std::vector<Sample>& samples) {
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

absl::StatusOr<Comparison> Compare(std::string name, Bytes segment, size_t pairs, Measurement ours,
                                   Measurement baseline) {
  if (isatty(STDERR_FILENO) != 0)
    fmt::print(stderr, "measuring {} in segments of {}\n", name, FormatSize(segment));
  std::vector<Sample> our_samples;
  std::vector<Sample> baseline_samples;
  std::vector<double> ratios;
  for (size_t pair = 0; pair <= pairs; ++pair) {
    KVTIER_RETURN_IF_ERROR(CheckInterrupt());
    const bool ours_first = pair % 2 == 0;
    KVTIER_ASSIGN_OR_RETURN(const Sample first, ours_first ? ours() : baseline());
    KVTIER_ASSIGN_OR_RETURN(const Sample second, ours_first ? baseline() : ours());
    if (pair == 0) continue;
    our_samples.push_back(ours_first ? first : second);
    baseline_samples.push_back(ours_first ? second : first);
    ratios.push_back(baseline_samples.back().seconds / our_samples.back().seconds);
  }
  std::sort(ratios.begin(), ratios.end());
  return Comparison{std::move(name),          segment,        Median(our_samples),
                    Median(baseline_samples), Median(ratios), ratios};
}

}  // namespace kvtier::bench
