#include "bench/harness/chart.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "absl/strings/str_replace.h"

namespace kvtier::bench {
namespace {

constexpr double kLeft = 70;
constexpr double kTop = 40;
constexpr double kBottom = 60;
constexpr double kLegendLine = 18;
// Okabe and Ito's, which colour-blind readers can tell apart.
constexpr std::array kColours = {"#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9"};

std::string Text(double x, double y, std::string_view anchor, std::string_view text,
                 std::string_view weight = "normal") {
  return fmt::format(R"(<text x="{:.1f}" y="{:.1f}" text-anchor="{}" font-weight="{}">{}</text>)",
                     x, y, anchor, weight, EscapedForMarkup(text));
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

double HeightOf(const Chart& chart, const ChartSize& size) {
  return kTop + kBottom +
         std::max(size.plot_height, kLegendLine * static_cast<double>(chart.series.size()));
}

std::string Draw(const Chart& chart, const ChartSize& size) {
  double largest = 0;
  for (const Chart::Series& series : chart.series) {
    for (const double value : series.values) largest = std::fmax(largest, value);
  }
  const double step = GridStep(largest);
  const int lines = std::max(1, static_cast<int>(std::ceil(largest / step)));
  const auto y_of = [&](double value) {
    return kTop + size.plot_height * (1 - value / (step * lines));
  };
  const auto x_of = [&](size_t tick) {
    return kLeft + size.plot_width * (static_cast<double>(tick) + 0.5) /
                       static_cast<double>(chart.ticks.size());
  };

  std::string svg =
      Text(kLeft, kTop - 16, "start", chart.title, "bold") +
      Text(kLeft + size.plot_width / 2, kTop + size.plot_height + 40, "middle", chart.x_label);
  for (int line = 0; line <= lines; ++line) {
    svg += fmt::format(R"(<path d="M{} {:.1f}h{}" stroke="#ddd"/>)", kLeft, y_of(step * line),
                       size.plot_width);
    svg += Text(kLeft - 8, y_of(step * line) + 4, "end", fmt::format("{:g}", step * line));
  }
  for (size_t tick = 0; tick < chart.ticks.size(); ++tick)
    svg += Text(x_of(tick), kTop + size.plot_height + 18, "middle", chart.ticks[tick]);

  double legend = kTop + 4;
  for (const Chart::Series& series : chart.series) {
    const char* colour = kColours[series.colour % kColours.size()];
    std::string path = fmt::format("M{} {}h26", kLeft + size.plot_width + 16, legend);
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
    svg += Text(kLeft + size.plot_width + 48, legend + 4, "start", series.name) + "\n";
    legend += kLegendLine;
  }
  return svg;
}

std::string Frame(double width, double height, const std::string& body) {
  return fmt::format(R"(<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {0} {1}" width="{0}" )"
                     R"(height="{1}" font-family="sans-serif" font-size="13">)"
                     R"(<rect width="100%" height="100%" fill="white"/>{2}</svg>)"
                     "\n",
                     width, height, body);
}

}  // namespace

std::string ToSvg(const std::vector<Chart>& charts, const ChartSize& size) {
  std::string body;
  double height = 0;
  for (const Chart& chart : charts) {
    body +=
        fmt::format(R"svg(<g transform="translate(0 {})">{}</g>)svg", height, Draw(chart, size));
    height += HeightOf(chart, size);
  }
  return Frame(kLeft + size.plot_width + size.legend_width, height, body);
}

std::string ToSvg(const RatioChart& chart) {
  constexpr double kNames = 190;
  constexpr double kPlot = 350;
  constexpr double kRow = 24;
  constexpr double kFarthest = 16;  // An interval beyond this factor runs to the edge.
  double least = 0.9;
  double most = 1.1;
  for (const RatioChart::Row& row : chart.rows) {
    least = std::fmin(least, std::max(row.low, std::fmin(1 / kFarthest, row.ratio)) / 1.02);
    most = std::fmax(most, std::min(row.high, std::fmax(kFarthest, row.ratio)) * 1.02);
  }
  const auto x_of = [&](double ratio) {
    return kNames +
           kPlot * std::log(std::clamp(ratio, least, most) / least) / std::log(most / least);
  };
  const double plot_height = kRow * static_cast<double>(chart.rows.size());
  const auto rule = [&](double ratio, std::string_view colour, std::string_view dashes) {
    return fmt::format(R"(<path d="M{:.1f} {}v{}" stroke="{}" stroke-dasharray="{}"/>)",
                       x_of(ratio), kTop, plot_height, colour, dashes);
  };

  std::string svg = Text(8, kTop - 16, "start", chart.title, "bold") +
                    Text(kNames + kPlot / 2, kTop + plot_height + 40, "middle", chart.x_label);
  std::vector<double> labelled;  // Round values come first, and keep others from crowding them.
  for (const double tick : {1.0, 0.1, 10.0, 0.5, 2.0, 0.25, 4.0, 0.8, 1.2, 0.6, 1.5, 0.9, 1.1}) {
    const auto is_near = [&](double x) { return std::abs(x - x_of(tick)) < 34; };
    if (tick < least || tick > most || std::ranges::any_of(labelled, is_near)) continue;
    labelled.push_back(x_of(tick));
    svg += rule(tick, tick == 1 ? "#555" : "#ddd", "none") +
           Text(x_of(tick), kTop + plot_height + 18, "middle", fmt::format("{:g}", tick));
  }
  svg += rule(chart.limit, kColours[1], "5 4");
  double y = kTop - kRow / 2;
  for (const RatioChart::Row& row : chart.rows) {
    y += kRow;
    svg += Text(kNames - 10, y + 4, "end", row.name, row.bold ? "bold" : "normal");
    if (std::isnan(row.low)) continue;
    svg += fmt::format(R"(<path d="M{:.1f} {}H{:.1f}" stroke="{}" stroke-width="2"/>)",
                       x_of(row.low), y, x_of(row.high), kColours[0]);
    svg += fmt::format(R"(<circle cx="{:.1f}" cy="{}" r="{}" fill="{}"/>)", x_of(row.ratio), y,
                       row.bold ? 6 : 4, kColours[0]);
  }
  return Frame(kNames + kPlot + 20, kTop + plot_height + kBottom - 10, svg);
}

std::string EscapedForMarkup(std::string_view text) {
  return absl::StrReplaceAll(std::string(text),
                             {{"&", "&amp;"}, {"<", "&lt;"}, {">", "&gt;"}, {"\"", "&quot;"}});
}

}  // namespace kvtier::bench
