#pragma once

#include <vector>

namespace kvtier::bench {

// Both are NaN without samples.
double Mean(const std::vector<double>& samples);
// The least sample that at least this share of the samples do not exceed.
double Quantile(std::vector<double> samples, double share);

}  // namespace kvtier::bench
