#pragma once

#include <array>

#include "kvtier/units.h"

namespace kvtier {

// Prefill time as a function of position and length: a token at position p costs
// `per_token + per_pair * p`, since it attends to all before it.
struct PrefillCurve {
  // The shape of an 8B model, whose attention costs as much as the rest at about 32K tokens.
  static PrefillCurve Typical(double per_token) { return {per_token, per_token / 32768}; }

  double SecondsFor(Tokens start, Tokens length) const {
    const auto count = static_cast<double>(length.count());
    return count * (per_token + per_pair * (static_cast<double>(start.count()) + count / 2));
  }

  double per_token = 0;
  double per_pair = 0;
};

// Fits a curve to workers' reports by least squares on relative errors; old reports fade. The fit
// includes a fixed cost per call, which the curve omits because a hit does not save it. Where the
// reports cannot tell the terms apart, the fit follows PrefillCurve::Typical.
class PrefillFit {
 public:
  void Add(Tokens start, Tokens length, Duration time);

  bool empty() const { return seconds_ == 0; }
  const PrefillCurve& curve() const { return curve_; }

 private:
  static constexpr size_t kTerms = 3;  // Per token, per pair and per call.
  using Row = std::array<double, kTerms>;

  struct Sums {
    // Adds one observation, whose error is measured relative to `scale`.
    void Add(Tokens start, Tokens length, double seconds, double scale);
    void Fade(double kept);
    Row Solve(unsigned terms) const;

    std::array<Row, kTerms> products{};
    Row with_time{};
  };

  Sums sums_;
  PrefillCurve curve_;
  double per_call_ = 0;
  // The reports' total time, and what they would total under PrefillCurve::Typical(1).
  double seconds_ = 0;
  double typical_seconds_ = 0;
};

}  // namespace kvtier
