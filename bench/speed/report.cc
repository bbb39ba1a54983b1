#include <map>
#include <nlohmann/json.hpp>

#include "base/errors.h"
#include "base/size_text.h"
#include "bench/speed/speed.h"

namespace kvtier::bench {
namespace {

using Json = nlohmann::ordered_json;

// For each name, the worst ratio among its rows.
std::map<std::string, double> WorstRatios(const SpeedReport& report) {
  std::map<std::string, double> worst;
  for (const Comparison& row : report.comparisons) {
    double& ratio = worst.emplace(row.name, row.ratio).first->second;
    ratio = row.is_cost ? std::max(ratio, row.ratio) : std::min(ratio, row.ratio);
  }
  return worst;
}

Json SideOf(const SpeedReport& report, const Comparison& row, const Sample& sample) {
  Json side = {{row.is_latency ? "milliseconds" : "gigabytes_per_second",
                row.FigureOf(sample, report.prefix)}};
  if (!row.is_latency) side["cpu_seconds"] = sample.cpu_seconds;
  if (sample.ticks.total > 0) side["stolen_share"] = sample.ticks.stolen_share();
  return side;
}

std::string RemarksOn(const Comparison& row) {
  constexpr double kWorthMention = 0.02;
  std::string text = row.note.empty() ? "" : "; " + row.note;
  const double ours = row.ours.ticks.stolen_share();
  const double baseline = row.baseline.ticks.stolen_share();
  if (std::max(ours, baseline) >= kWorthMention) {
    text += fmt::format("; the hypervisor took {:.0f}% of the CPUs, and {:.0f}% in the baseline",
                        ours * 100, baseline * 100);
  }
  return text;
}

}  // namespace

std::string ToText(const SpeedReport& report) {
  constexpr const char* kRow = "{:<34}{:>8}{:>25}{:>13}{:>7}{:>13}{:>7}{:>9}  {}\n";
  std::string text = fmt::format(
      "A prefix of {}; medians of {} alternating pairs. CPU is worker and daemon together.\n",
      FormatSize(report.prefix), report.pairs);
  if (!report.gpu.empty()) text += fmt::format("GPU: {}\n", report.gpu);
  text += "\n" + fmt::format(kRow, "", "segment", "", "kvtier", "CPU s", "baseline", "CPU s",
                             "ratio", "range");
  for (const Comparison& row : report.comparisons) {
    const auto figure = [&](const Sample& sample) {
      return fmt::format("{:.{}f} {}", row.FigureOf(sample, report.prefix), row.is_latency ? 3 : 2,
                         row.is_latency ? "ms" : "GB/s");
    };
    const auto cpu = [&](const Sample& sample) {
      return row.is_latency ? "" : fmt::format("{:.3f}", sample.cpu_seconds);
    };
    text += fmt::format(
        kRow, row.name, FormatSize(row.segment), row.variant, figure(row.ours), cpu(row.ours),
        figure(row.baseline), cpu(row.baseline), fmt::format("{:#.3g}", row.ratio),
        fmt::format("{:#.3g} to {:#.3g}{}", row.ratios.front(), row.ratios.back(), RemarksOn(row)));
  }
  text += "\nRatios, the worst of each name:\n";
  for (const auto& [name, ratio] : WorstRatios(report))
    text += fmt::format("  {:<34}{:#.3g}\n", name, ratio);
  return report.not_measured.empty()
             ? text
             : text + fmt::format("\nNot measured: {}\n", report.not_measured);
}

std::string ToJson(const SpeedReport& report) {
  Json json = {{"ratios", WorstRatios(report)},
               {"prefix_bytes", report.prefix.count()},
               {"pairs", report.pairs},
               {"gpu", report.gpu},
               {"not_measured", report.not_measured}};
  for (const Comparison& row : report.comparisons) {
    json["comparisons"].push_back({{"name", row.name},
                                   {"segment_bytes", row.segment.count()},
                                   {"variant", row.variant},
                                   {"kvtier", SideOf(report, row, row.ours)},
                                   {"baseline", SideOf(report, row, row.baseline)},
                                   {"ratio", row.ratio},
                                   {"pair_ratios", row.ratios},
                                   {"note", row.note}});
  }
  return json.dump(2) + "\n";
}

}  // namespace kvtier::bench
