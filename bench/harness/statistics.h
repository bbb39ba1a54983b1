#pragma once

#include <cmath>
#include <vector>

namespace kvtier::bench {

// Both are NaN without samples.
double Mean(const std::vector<double>& samples);
// The least sample that at least this share of the samples do not exceed.
double Quantile(std::vector<double> samples, double share);

// A mean, with what is known of its error. All is NaN without enough samples.
struct Estimate {
  // Of at least two independent samples.
  static Estimate OfMean(const std::vector<double>& samples);
  // The plain mean of independent estimates, with Welch and Satterthwaite's degrees of freedom.
  static Estimate Combined(const std::vector<Estimate>& parts);

  // Half the width of Student's two-sided interval, such as that for 0.99.
  double Margin(double confidence) const;

  double mean = NAN;
  double variance = NAN;  // Of the mean, not of the samples.
  double degrees_of_freedom = NAN;
};

}  // namespace kvtier::bench
