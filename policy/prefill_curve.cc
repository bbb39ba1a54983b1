#include "policy/prefill_curve.h"

#include <algorithm>
#include <numeric>

namespace kvtier {
namespace {

constexpr double kKeptPerReport = 1 - 1.0 / 128;
// An anchor's error counts a tenth as much as a report's.
constexpr double kAnchorSlack = 10;
// One stalled prefill must not make a model look slow for long.
constexpr double kLargestSurprise = 8;

}  // namespace

void PrefillFit::Sums::Add(Tokens start, Tokens length, double seconds, double scale) {
  const Row row = {PrefillCurve{1, 0}.SecondsFor(start, length) / scale,
                   PrefillCurve{0, 1}.SecondsFor(start, length) / scale, 1 / scale};
  for (size_t i = 0; i < kTerms; ++i) {
    for (size_t j = 0; j < kTerms; ++j) products[i][j] += row[i] * row[j];
    with_time[i] += row[i] * seconds / scale;
  }
}

void PrefillFit::Sums::Fade(double kept) {
  for (size_t i = 0; i < kTerms; ++i) {
    for (double& product : products[i]) product *= kept;
    with_time[i] *= kept;
  }
}

// Gauss-Jordan elimination over the terms whose bit is set; the others are zero.
PrefillFit::Row PrefillFit::Sums::Solve(unsigned terms) const {
  std::array<Row, kTerms> left = products;
  Row right = with_time;
  const auto used = [terms](size_t term) { return (terms >> term & 1) != 0; };
  for (size_t pivot = 0; pivot < kTerms; ++pivot) {
    for (size_t i = 0; used(pivot) && i < kTerms; ++i) {
      if (i == pivot) continue;
      const double factor = left[i][pivot] / left[pivot][pivot];
      for (size_t j = 0; j < kTerms; ++j) left[i][j] -= factor * left[pivot][j];
      right[i] -= factor * right[pivot];
    }
  }
  for (size_t i = 0; i < kTerms; ++i) right[i] = used(i) ? right[i] / left[i][i] : 0;
  return right;
}

void PrefillFit::Add(Tokens start, Tokens length, Duration time) {
  if (length == Tokens(0) || time <= Duration()) return;
  const double expected = empty() ? Seconds(time) : curve_.SecondsFor(start, length) + per_call_;
  const double seconds = std::min(Seconds(time), kLargestSurprise * expected);
  const double level = empty() ? 0 : seconds_ / typical_seconds_;
  seconds_ = seconds_ * kKeptPerReport + seconds;
  typical_seconds_ =
      typical_seconds_ * kKeptPerReport + PrefillCurve::Typical(1).SecondsFor(start, length);

  // Errors are relative, so when all gets slower the old reports would outweigh the new.
  const double kept = std::min(1.0, level * typical_seconds_ / seconds_);
  sums_.Fade(kKeptPerReport * kept * kept);
  sums_.Add(start, length, seconds, expected);

  Sums anchored = sums_;
  const PrefillCurve typical = PrefillCurve::Typical(seconds_ / typical_seconds_);
  for (const auto& [from, count] : {std::pair(0, 64), {0, 8192}, {32768, 8192}}) {
    const double anchor = typical.SecondsFor(Tokens(from), Tokens(count));
    anchored.Add(Tokens(from), Tokens(count), anchor, kAnchorSlack * (anchor + per_call_));
  }
  // The best fit in which no term is negative. The cost per token alone always qualifies.
  double best = -1;
  for (const unsigned terms : {0b001U, 0b011U, 0b101U, 0b111U}) {
    const Row fit = anchored.Solve(terms);
    const double explained =
        std::inner_product(fit.begin(), fit.end(), anchored.with_time.begin(), 0.0);
    if (!(explained > best) || *std::min_element(fit.begin(), fit.end()) < 0) continue;
    best = explained;
    curve_ = {fit[0], fit[1]};
    per_call_ = fit[2];
  }
}

}  // namespace kvtier
