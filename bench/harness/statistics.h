#pragma once

#include <cmath>
#include <vector>

namespace kvtier::bench {

// These return NaN if there are no samples.
double Mean(const std::vector<double>& samples);
double Median(std::vector<double> samples);
// The nearest-rank quantile, which is always one of the samples.
double Quantile(std::vector<double> samples, double share);

// A mean, with what is known of its error. All is NaN without enough samples.
struct Estimate {
  // Of at least two independent samples.
  static Estimate OfMean(const std::vector<double>& samples);
  // The plain mean of independent estimates, with Welch and Satterthwaite's degrees of freedom.
  static Estimate Combined(const std::vector<Estimate>& parts);

  // Half the width of Student's two-sided confidence interval, for a `confidence` such as 0.99.
  double Margin(double confidence) const;

  double mean = NAN;
  double variance = NAN;  // Of the mean, not of the samples.
  double degrees_of_freedom = NAN;
};

}  // namespace kvtier::bench
