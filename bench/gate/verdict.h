// The rules of promotion; docs/internals/gate.md states them.
#pragma once

#include <cmath>
#include <string>
#include <vector>

#include "bench/gate/samples.h"

namespace kvtier::bench::gate {

// In rising precedence: a definite failure outranks the lack of a verdict.
enum class Finding : uint8_t { kPass, kNoVerdict, kFail };

inline constexpr double kDecodeLimit = 1.05;
// Two-sided, so that each end is the one-sided 95% bound that a test of "no worse" uses.
inline constexpr double kDecodeConfidence = 0.9;

// The candidate's cost as a multiple of another arm's, so lower is better: a rate is inverted.
// All NaN without enough samples.
struct Ratio {
  bool known() const { return !std::isnan(low); }

  double low = NAN;
  double value = NAN;
  double high = NAN;
};
std::string ToText(const Ratio& ratio);

struct Comparison {
  std::vector<Ratio> cells;  // One for each of the plan's.
  Ratio combined;            // The geometric mean of the measured cells that ran.
};

struct Check {
  std::string name;
  Finding finding = Finding::kNoVerdict;
  std::string detail;
};

struct Verdict {
  Finding finding = Finding::kNoVerdict;  // kPass promotes.
  std::vector<Check> checks;
  Comparison primary;  // Against current.
  Comparison decode;   // Against disk-off.
};

Verdict Judge(const Samples& samples);

}  // namespace kvtier::bench::gate
