#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "policy/position_table.h"

namespace kvtier {

// A sliding window or a snapshot is of use only to a hit that ends at its position. This class
// learns how often the requests that pass through such a position do resume from it. A chat never
// returns to the end of an earlier turn, while a tree search does so all the time.
class ResumeRates {
 public:
  // For Place::kMidway, the time saved as a multiple of one position's prefill. For the other
  // places, the chance that the prefill since prompts last parted is saved.
  double operator[](Place place) const;

  // A request passed through a stored window or snapshot. If it resumed there, `saved` is the
  // number of positions that this segment stood for, and otherwise zero.
  void Observe(Place place, double saved);

  // For a later process. Consume takes those bytes off the front, and has no value if they are
  // invalid.
  std::string Encoded() const;
  static std::optional<ResumeRates> Consume(std::string_view& encoded);

 private:
  // A mean that follows its latest thousand samples or so. The first value counts as `samples`.
  struct Mean {
    void Add(double sample);

    float value;
    uint32_t samples;
  };

  Mean midway_{1.0F / 32, 1024};
  Mean former_end_{0.5F, 2};
};

}  // namespace kvtier
