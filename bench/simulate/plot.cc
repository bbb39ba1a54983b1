// Draws simulations as line charts, one below the other, in self-contained SVG.
#include <fmt/format.h>

#include <cmath>
#include <map>
#include <set>

#include "absl/strings/str_replace.h"
#include "base/size_text.h"
#include "base/text.h"
#include "bench/harness/statistics.h"
#include "bench/simulate/results.h"

namespace kvtier::bench {
namespace {

constexpr double kLeft = 70;
constexpr double kTop = 40;
constexpr double kWidth = 540;
constexpr double kHeight = 230;
constexpr double kBottom = 60;
constexpr double kLegendWidth = 250;
constexpr double kLegendLine = 18;
// Okabe and Ito's, which colour-blind readers can tell apart.
constexpr std::array kColours = {"#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9"};

// The cells of one policy and one size, by the size that varies.
using Line = std::map<Bytes, const SimulationResult*>;
using Lines = std::map<std::pair<Bytes, std::string>, Line>;
using Measure = double (*)(const SimulationResult&);

std::string Label(double x, double y, std::string_view anchor, const std::string& text) {
  return fmt::format(R"(<text x="{:.1f}" y="{:.1f}" text-anchor="{}">{}</text>)", x, y, anchor,
                     absl::StrReplaceAll(text, {{"&", "&amp;"}, {"<", "&lt;"}, {">", "&gt;"}}));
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

const char* DashesOf(const std::string& policy) {
  static const std::map<std::string, const char*> dashes = {{"benefit", "none"},
                                                            {"lru", "5 4"},
                                                            {"arc", "2 3"},
                                                            {"s3fifo", "10 3"},
                                                            {"wtinylfu", "8 3 2 3"}};
  return dashes.at(policy);
}

// The sizes are evenly spaced, and the y axis starts at zero. Policies of one size share a colour.
std::string Draw(const Lines& lines, Measure measure, bool by_ram) {
  double largest = 0;
  for (const auto& [name, line] : lines) {
    for (const auto& [size, result] : line) largest = std::fmax(largest, measure(*result));
  }
  const double step = GridStep(largest);
  const double top = step * std::max(1.0, std::ceil(largest / step));
  const auto y_of = [&](double value) { return kTop + kHeight * (1 - value / top); };
  std::string svg =
      Label(kLeft + kWidth / 2, kTop + kHeight + 40, "middle", by_ram ? "RAM" : "SSD");
  for (int rule = 0; step * rule < top + step / 2; ++rule) {
    svg +=
        fmt::format(R"(<path d="M{} {:.1f}h{}" stroke="#ddd"/>)", kLeft, y_of(step * rule), kWidth);
    svg += Label(kLeft - 8, y_of(step * rule) + 4, "end", fmt::format("{:g}", step * rule));
  }

  std::set<Bytes> coloured;
  double legend = kTop + 4;
  for (const auto& [name, line] : lines) {
    const auto [other, policy] = name;
    coloured.insert(other);
    const char* colour = kColours[(coloured.size() - 1) % kColours.size()];
    const double spacing = kWidth / static_cast<double>(line.size());
    std::string path = fmt::format("M{} {}h26M", kLeft + kWidth + 16, legend);
    for (double x = kLeft - spacing / 2; const auto& [size, result] : line) {
      x += spacing;
      if (&line == &lines.begin()->second)
        svg += Label(x, kTop + kHeight + 18, "middle", FormatSize(size));
      const double y = y_of(measure(*result));
      if (std::isnan(y)) continue;
      path += fmt::format("{:.1f} {:.1f} ", x, y);
      svg += fmt::format(R"(<circle cx="{:.1f}" cy="{:.1f}" r="3" fill="{}"/>)", x, y, colour);
    }
    svg += fmt::format(
        R"(<path d="{}" fill="none" stroke="{}" stroke-width="2" stroke-dasharray="{}"/>)", path,
        colour, DashesOf(policy));
    svg += Label(kLeft + kWidth + 48, legend + 4, "start",
                 fmt::format("{}, {} {}", policy, by_ram ? "SSD" : "RAM", FormatSize(other)));
    legend += kLegendLine;
  }
  return svg;
}

}  // namespace

std::string ToSvg(const std::vector<SimulatedCell>& cells) {
  using In = const SimulationResult&;
  const std::vector<std::pair<const char*, Measure>> measures = {
      {"prefill time saved, %",
       [](In in) { return 100 * in.saved_prefill_seconds / in.cold_prefill_seconds; }},
      {"mean TTFT, s", [](In in) { return Mean(in.ttfts); }},
      {"written to the SSD, GiB",
       [](In in) { return static_cast<double>(in.ssd_written.count()) / (1 << 30); }}};
  const bool by_ram = std::ranges::all_of(
      cells, [&](const SimulatedCell& cell) { return cell.node.ssd == cells[0].node.ssd; });
  std::map<std::string, Lines> workloads;
  for (const auto& [workload, policy, node, result] : cells)
    workloads[workload->name][{by_ram ? node.ssd : node.ram, policy}]
             [by_ram ? node.ram : node.ssd] = &result;

  std::string body;
  double height = 0;
  for (const auto& [workload, lines] : workloads) {
    for (const auto& [title, measure] : measures) {
      body += fmt::format("<g transform=\"translate(0 {})\">{}{}</g>\n", height,
                          Label(kLeft, kTop - 16, "start",
                                fmt::format("{}: {} (modelled)", Quoted(workload), title)),
                          Draw(lines, measure, by_ram));
      height += kTop + kBottom + std::max(kHeight, kLegendLine * static_cast<double>(lines.size()));
    }
  }
  return fmt::format(R"(<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {0} {1}" width="{0}" )"
                     R"(height="{1}" font-family="sans-serif" font-size="13">)"
                     R"(<rect width="100%" height="100%" fill="white"/>{2}</svg>)"
                     "\n",
                     kLeft + kWidth + kLegendWidth, height, body);
}

}  // namespace kvtier::bench
