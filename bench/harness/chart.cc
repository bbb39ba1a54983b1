#include "bench/harness/chart.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "absl/strings/str_replace.h"

namespace kvtier::bench {
namespace {

constexpr double kPlotWidth = 540;
constexpr double kPlotHeight = 230;
constexpr double kLegendWidth = 250;
constexpr double kLeft = 70;
constexpr double kTop = 40;
constexpr double kBottom = 60;
constexpr double kLegendLine = 18;
// Okabe and Ito's, which colour-blind readers can tell apart.
constexpr std::array kColours = {"#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9"};

std::string Text(double x, double y, std::string_view anchor, std::string_view text,
                 std::string_view weight = "normal") {
  return fmt::format(
      R"(<text x="{:.1f}" y="{:.1f}" text-anchor="{}" font-weight="{}">{}</text>)", x, y, anchor,
      weight,
      absl::StrReplaceAll(std::string(text),
                          {{"&", "&amp;"}, {"<", "&lt;"}, {">", "&gt;"}, {"\"", "&quot;"}}));
}

// 1, 2 or 5 times a power of ten, such that at most five reach `largest`.
double GridStep(double largest) {
  if (largest <= 0) return 1;
  const double power = std::pow(10, std::floor(std::log10(largest / 5)));
  for (const double factor : {1, 2, 5}) {
    if (factor * power * 5 >= largest) return factor * power;
  }
  return 10 * power;
}

double HeightOf(const Chart& chart) {
  return kTop + kBottom +
         std::max(kPlotHeight, kLegendLine * static_cast<double>(chart.series.size()));
}

std::string Draw(const Chart& chart) {
  double largest = 0;
  for (const Chart::Series& series : chart.series) {
    for (const double value : series.values) largest = std::fmax(largest, value);
  }
  const double step = GridStep(largest);
  const int lines = std::max(1, static_cast<int>(std::ceil(largest / step)));
  const auto y_of = [&](double value) { return kTop + kPlotHeight * (1 - value / (step * lines)); };
  const auto x_of = [&](size_t tick) {
    return kLeft +
           kPlotWidth * (static_cast<double>(tick) + 0.5) / static_cast<double>(chart.ticks.size());
  };

  std::string svg = Text(kLeft, kTop - 16, "start", chart.title, "bold") +
                    Text(kLeft + kPlotWidth / 2, kTop + kPlotHeight + 40, "middle", chart.x_label);
  for (int line = 0; line <= lines; ++line) {
    svg += fmt::format(R"(<path d="M{} {:.1f}h{}" stroke="#ddd"/>)", kLeft, y_of(step * line),
                       kPlotWidth);
    svg += Text(kLeft - 8, y_of(step * line) + 4, "end", fmt::format("{:g}", step * line));
  }
  for (size_t tick = 0; tick < chart.ticks.size(); ++tick)
    svg += Text(x_of(tick), kTop + kPlotHeight + 18, "middle", chart.ticks[tick]);

  double legend = kTop + 4;
  for (const Chart::Series& series : chart.series) {
    const char* colour = kColours[series.colour % kColours.size()];
    std::string path = fmt::format("M{} {}h26", kLeft + kPlotWidth + 16, legend);
    for (size_t tick = 0; tick < series.values.size(); ++tick) {
      if (std::isnan(series.values[tick])) continue;
      const bool joined = tick > 0 && !std::isnan(series.values[tick - 1]);
      path +=
          fmt::format("{}{:.1f} {:.1f}", joined ? 'L' : 'M', x_of(tick), y_of(series.values[tick]));
      svg += fmt::format(R"(<circle cx="{:.1f}" cy="{:.1f}" r="3" fill="{}"/>)", x_of(tick),
                         y_of(series.values[tick]), colour);
    }
    svg += fmt::format(
        R"(<path d="{}" fill="none" stroke="{}" stroke-width="2" stroke-dasharray="{}"/>)", path,
        colour, series.dashed ? "5 4" : "none");
    svg += Text(kLeft + kPlotWidth + 48, legend + 4, "start", series.name) + "\n";
    legend += kLegendLine;
  }
  return svg;
}

}  // namespace

std::string ToSvg(const std::vector<Chart>& charts) {
  std::string body;
  double height = 0;
  for (const Chart& chart : charts) {
    body += fmt::format(R"svg(<g transform="translate(0 {})">{}</g>)svg", height, Draw(chart));
    height += HeightOf(chart);
  }
  return fmt::format(R"(<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {0} {1}" width="{0}" )"
                     R"(height="{1}" font-family="sans-serif" font-size="13">)"
                     R"(<rect width="100%" height="100%" fill="white"/>{2}</svg>)"
                     "\n",
                     kLeft + kPlotWidth + kLegendWidth, height, body);
}

}  // namespace kvtier::bench
