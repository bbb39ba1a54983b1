// Statistics over a sliding window of time, for `kvtier check`.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "kvtier/units.h"

namespace kvtier::daemon {

// Latencies in buckets that are 2% wide, so a quantile is within 1% of a true sample's value.
class LatencySketch {
 public:
  void Add(Duration latency, uint64_t samples = 1);
  // A transfer that failed never finished, so it counts as slower than any limit.
  void AddFailures(uint64_t samples) { Add(kLongest, samples); }
  LatencySketch& operator+=(const LatencySketch& other);

  uint64_t samples() const { return samples_; }
  // The least latency that this share of the samples does not exceed. There must be samples.
  double QuantileSeconds(double share) const;

  static constexpr std::chrono::hours kLongest{24};

 private:
  std::vector<uint64_t> buckets_;  // As many as the slowest sample needs.
  uint64_t samples_ = 0;
};

struct LookupTotals {
  LookupTotals& operator+=(const LookupTotals& other);

  uint64_t requests = 0;
  Tokens requested;
  Tokens found;
  Tokens lost;  // Found, but then not delivered.
};

// Sums of `Value` over a sliding window, which moves in steps of a twentieth.
template <typename Value>
class Recent {
 public:
  explicit Recent(Duration window) : step_(window / kSlices) {}

  Value& At(Time now) {
    Slice& slice = slices_[StepOf(now) % kSlices];
    if (slice.step != StepOf(now)) slice = {StepOf(now)};
    return slice.value;
  }

  Value Total(Time now) const {
    Value total;
    for (const Slice& slice : slices_) {
      if (StepOf(now) - slice.step < kSlices) total += slice.value;
    }
    return total;
  }

 private:
  static constexpr int64_t kSlices = 20;
  struct Slice {
    int64_t step = 0;
    Value value;
  };

  int64_t StepOf(Time time) const { return time.time_since_epoch() / step_; }

  Duration step_;
  std::array<Slice, kSlices> slices_;
};

}  // namespace kvtier::daemon
