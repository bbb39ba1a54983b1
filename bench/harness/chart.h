// Charts as self-contained SVG.
#pragma once

#include <string>
#include <string_view>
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

struct ChartSize {
  double plot_width = 540;
  double plot_height = 230;
  double legend_width = 250;
};

// The charts one below the other, each with its legend. The y axis starts at zero.
std::string ToSvg(const std::vector<Chart>& charts, const ChartSize& size = {});

// Ratios with their intervals, one to a row, on a logarithmic axis.
struct RatioChart {
  struct Row {
    std::string name;
    double low = 0;  // NaN leaves the row empty.
    double ratio = 0;
    double high = 0;
    bool bold = false;
  };

  std::string title;
  std::string x_label;
  double limit = 1;  // Gets a dashed line.
  std::vector<Row> rows;
};

std::string ToSvg(const RatioChart& chart);

// For an element's content or a quoted attribute, in SVG or HTML.
std::string EscapedForMarkup(std::string_view text);

}  // namespace kvtier::bench
