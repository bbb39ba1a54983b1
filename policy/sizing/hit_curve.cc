#include "policy/sizing/hit_curve.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

namespace kvtier {

double HitCurve::StepOf(Bytes size) {
  return std::clamp(std::log2(static_cast<double>(size.count())) * kStepsPerDoubling, 0.0,
                    double{std::tuple_size_v<decltype(tokens_)> - 1});
}

void HitCurve::Add(Bytes depth, double tokens) {
  tokens_[static_cast<size_t>(std::ceil(StepOf(depth)))] += tokens;
}

void HitCurve::Scale(double factor) {
  for (double& tokens : tokens_) tokens *= factor;
}

double HitCurve::HitsAt(Bytes size) const {
  const double step = StepOf(size);
  const auto* last = tokens_.begin() + static_cast<size_t>(std::ceil(step));
  return std::accumulate(tokens_.begin(), last, 0.0) + *last * (1 - (std::ceil(step) - step));
}

double HitCurve::BestHitsAt(Bytes size) const {
  struct Point {
    double size = 0;
    double hits = 0;
  };
  const auto slope = [](Point from, Point to) {
    return (to.hits - from.hits) / (to.size - from.size);
  };
  std::vector<Point> hull(1);
  for (size_t index = 0; index < tokens_.size(); ++index) {
    const Point next{std::exp2(static_cast<double>(index) / kStepsPerDoubling),
                     hull.back().hits + tokens_[index]};
    while (hull.size() > 1 && slope(hull.end()[-2], hull.back()) <= slope(hull.back(), next))
      hull.pop_back();
    hull.push_back(next);
  }
  const auto wanted = static_cast<double>(size.count());
  const auto after = std::ranges::upper_bound(hull, wanted, {}, &Point::size);
  if (after == hull.end()) return hull.back().hits;
  return after->hits - slope(after[-1], *after) * (after->size - wanted);
}

double HitCurve::most_hits() const { return std::accumulate(tokens_.begin(), tokens_.end(), 0.0); }

Bytes HitCurve::SizeFor(double hits) const {
  double step = 0;
  for (size_t index = 0; index < tokens_.size() && hits > 0; hits -= tokens_[index++]) {
    if (tokens_[index] > 0)
      step = static_cast<double>(index) - 1 + std::min(1.0, hits / tokens_[index]);
  }
  return Bytes(static_cast<uint64_t>(std::ceil(std::exp2(step / kStepsPerDoubling))));
}

}  // namespace kvtier
