#include "bench/statistics.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace kvtier::bench {

double Mean(const std::vector<double>& samples) {
  if (samples.empty()) return NAN;
  return std::accumulate(samples.begin(), samples.end(), 0.0) / static_cast<double>(samples.size());
}

double Quantile(std::vector<double> samples, double share) {
  if (samples.empty()) return NAN;
  const auto rank =
      static_cast<std::ptrdiff_t>(std::ceil(share * static_cast<double>(samples.size())));
  const auto chosen = samples.begin() + std::max<std::ptrdiff_t>(rank - 1, 0);
  std::nth_element(samples.begin(), chosen, samples.end());
  return *chosen;
}

}  // namespace kvtier::bench
