#include "bench/harness/statistics.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>

namespace kvtier::bench {
namespace {

// The t that Student's |T| stays under with this probability. With t = sqrt(v) tan(a), the density
// of the angle is proportional to cos(a)^(v - 1), which is summed here over its finite range.
double CriticalValue(double confidence, double v) {
  constexpr size_t kSteps = 20000;
  const double step = std::min(std::numbers::pi / 2, 12 / std::sqrt(v)) / kSteps;
  std::vector<double> sums(kSteps + 1);
  for (size_t i = 0; i < kSteps; ++i)
    sums[i + 1] = sums[i] + std::pow(std::cos((static_cast<double>(i) + 0.5) * step), v - 1);
  const double wanted = confidence * sums.back();
  const auto above = std::upper_bound(sums.begin(), sums.end(), wanted);
  const double steps =
      static_cast<double>(above - sums.begin()) - (*above - wanted) / (*above - above[-1]);
  return std::sqrt(v) * std::tan(steps * step);
}

}  // namespace

double Mean(const std::vector<double>& samples) {
  if (samples.empty()) return NAN;
  return std::accumulate(samples.begin(), samples.end(), 0.0) / static_cast<double>(samples.size());
}

double Median(std::vector<double> samples) {
  if (samples.empty()) return NAN;
  std::ranges::sort(samples);
  return (samples[samples.size() / 2] + samples[(samples.size() - 1) / 2]) / 2;
}

double Quantile(std::vector<double> samples, double share) {
  if (samples.empty()) return NAN;
  const auto rank =
      static_cast<std::ptrdiff_t>(std::ceil(share * static_cast<double>(samples.size())));
  const auto chosen = samples.begin() + std::max<std::ptrdiff_t>(rank - 1, 0);
  std::nth_element(samples.begin(), chosen, samples.end());
  return *chosen;
}

Estimate Estimate::OfMean(const std::vector<double>& samples) {
  if (samples.size() < 2) return {};
  const auto count = static_cast<double>(samples.size());
  const double mean = Mean(samples);
  double squares = 0;
  for (const double sample : samples) squares += (sample - mean) * (sample - mean);
  return {mean, squares / (count - 1) / count, count - 1};
}

Estimate Estimate::Combined(const std::vector<Estimate>& parts) {
  if (parts.empty()) return {};
  const auto count = static_cast<double>(parts.size());
  double means = 0;
  double variances = 0;
  double spread = 0;
  for (const Estimate& part : parts) {
    means += part.mean;
    variances += part.variance;
    spread += part.variance * part.variance / part.degrees_of_freedom;
  }
  return {means / count, variances / (count * count), variances * variances / spread};
}

double Estimate::Margin(double confidence) const {
  if (!(variance > 0)) return variance;
  return CriticalValue(confidence, degrees_of_freedom) * std::sqrt(variance);
}

}  // namespace kvtier::bench
