// Line charts as self-contained SVG.
#pragma once

#include <string>
#include <vector>

namespace kvtier::bench {

struct Chart {
  struct Series {
    std::string name;
    std::vector<double> values;  // One for each tick; NaN leaves a gap.
    size_t colour = 0;
    bool dashed = false;
  };

  std::string title;
  std::string x_label;
  std::vector<std::string> ticks;  // Evenly spaced.
  std::vector<Series> series;
};

// The charts one below the other, each with its legend. The y axis starts at zero.
std::string ToSvg(const std::vector<Chart>& charts);

}  // namespace kvtier::bench
