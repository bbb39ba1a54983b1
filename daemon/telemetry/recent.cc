#include "daemon/telemetry/recent.h"

#include <algorithm>
#include <cmath>

namespace kvtier::daemon {
namespace {

// Bucket i holds the latencies from kGrowth^i up to kGrowth^(i+1) nanoseconds.
constexpr double kGrowth = 1.02;

}  // namespace

void LatencySketch::Add(Duration latency, uint64_t samples) {
  const auto nanoseconds =
      std::clamp<std::chrono::nanoseconds>(latency, std::chrono::nanoseconds(1), kLongest);
  const auto bucket =
      static_cast<size_t>(std::log(static_cast<double>(nanoseconds.count())) / std::log(kGrowth));
  if (bucket >= buckets_.size()) buckets_.resize(bucket + 1);
  buckets_[bucket] += samples;
  samples_ += samples;
}

LatencySketch& LatencySketch::operator+=(const LatencySketch& other) {
  buckets_.resize(std::max(buckets_.size(), other.buckets_.size()));
  for (size_t i = 0; i < other.buckets_.size(); ++i) buckets_[i] += other.buckets_[i];
  samples_ += other.samples_;
  return *this;
}

double LatencySketch::QuantileSeconds(double share) const {
  const auto rank =
      std::clamp<uint64_t>(std::ceil(share * static_cast<double>(samples_)), 1, samples_);
  size_t bucket = 0;
  for (uint64_t seen = buckets_.at(0); seen < rank;) seen += buckets_[++bucket];
  return std::pow(kGrowth, static_cast<double>(bucket) + 0.5) * 1e-9;
}

LookupTotals& LookupTotals::operator+=(const LookupTotals& other) {
  requests += other.requests;
  requested += other.requested;
  found += other.found;
  lost += other.lost;
  return *this;
}

}  // namespace kvtier::daemon
