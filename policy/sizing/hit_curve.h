#pragma once

#include <array>

#include "kvtier/units.h"

namespace kvtier {

// The tokens that an LRU cache hits, as a function of its size.
class HitCurve {
 public:
  // Counts tokens that hit in every cache of at least `depth`.
  void Add(Bytes depth, double tokens);
  void Scale(double factor);

  double HitsAt(Bytes size) const;
  // The same on the curve's concave hull. A cache reaches that by keeping a part of the prompts for
  // longer, where LRU would drop all of them just before they return.
  double BestHitsAt(Bytes size) const;
  double most_hits() const;
  // The smallest size that has this many hits, or most_hits() if that is less.
  Bytes SizeFor(double hits) const;

 private:
  static constexpr size_t kStepsPerDoubling = 16;

  static double StepOf(Bytes size);

  // Element i has the depths whose step is above i - 1, and at most i.
  std::array<double, 56 * kStepsPerDoubling> tokens_{};
};

}  // namespace kvtier
