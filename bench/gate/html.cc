#include <fmt/format.h>

#include "bench/gate/report.h"
#include "bench/gate/tables.h"
#include "bench/harness/chart.h"

namespace kvtier::bench::gate {
namespace {

constexpr std::string_view kStyle = R"(
body { font: 15px/1.45 system-ui, sans-serif; color: #1c2128; background: white;
       max-width: 1240px; margin: 0 auto; padding: 20px; overflow-wrap: break-word }
h1 { font-size: 26px; margin: 8px 0 }
h2 { font-size: 20px; margin: 36px 0 8px; padding-top: 12px; border-top: 1px solid #d0d7de }
p { margin: 8px 0 } .note { color: #57606a; font-size: 13px }
.scroll { overflow-x: auto; margin: 14px 0 }
table { border-collapse: collapse; width: 100%; font-size: 13px }
th, td { text-align: left; padding: 3px 8px; border-bottom: 1px solid #e6eaef }
th { background: #f3f5f8; vertical-align: bottom }
.number { text-align: right; font-variant-numeric: tabular-nums }
td.number, .checks td:not(:last-child), .summary td + td { white-space: nowrap }
.checks table { font-size: 15px }
.hashes td + td { font-family: monospace }
.columns { display: grid; gap: 0 32px; align-items: start;
           grid-template-columns: repeat(auto-fit, minmax(min(480px, 100%), 1fr)) }
svg { max-width: 100%; height: auto }
.finding { border-radius: 5px; padding: 1px 9px; font-weight: 600; white-space: nowrap }
.pass { background: #d7f5df; color: #0b5a26 } .fail { background: #ffe0de; color: #a01620 }
.open { background: #fff2c2; color: #6b4e00 }
)";

constexpr ChartSize kChartSize{.plot_width = 360, .plot_height = 130, .legend_width = 130};
// Keeps the labels of repeats, and the names of cells, from running into their neighbours.
constexpr size_t kMostTickLabels = 16;
constexpr size_t kLongestName = 22;

std::string Element(std::string_view tag, std::string_view text, std::string_view style = "") {
  return fmt::format("<{0}{1}>{2}</{0}>", tag,
                     style.empty() ? "" : fmt::format(R"( class="{}")", style),
                     EscapedForMarkup(text));
}

std::string Badge(Finding finding, std::string_view text) {
  return Element("span", text,
                 fmt::format("finding {}", NameFrom(finding, {"pass", "open", "fail"})));
}

std::string Columns(const std::string& left, const std::string& right) {
  return fmt::format("<div class=\"columns\"><div>{}</div><div>{}</div></div>\n", left, right);
}

std::string Row(const Table& table, const std::vector<std::string>& cells, std::string_view tag) {
  std::string row = "<tr>";
  for (size_t column = 0; column < cells.size(); ++column)
    row += Element(tag, cells[column], column < table.text_columns ? "" : "number");
  return row + "</tr>\n";
}

std::string Frame(const Table& table, const std::string& rows, std::string_view style) {
  if (rows.empty()) return "";
  return fmt::format("<div class=\"scroll {}\"><table>{}{}</table></div>\n", style,
                     Row(table, table.header, "th"), rows);
}

std::string Render(const Table& table, std::string_view style = "") {
  std::string rows;
  for (const std::vector<std::string>& row : table.rows) rows += Row(table, row, "td");
  return Frame(table, rows, style);
}

std::string RenderChecks(const Verdict& verdict) {
  const Table table = ChecksTable(verdict);
  std::string rows;
  for (size_t i = 0; i < table.rows.size(); ++i) {
    rows += fmt::format("<tr>{}<td>{}</td>{}</tr>\n", Element("td", table.rows[i][0]),
                        Badge(verdict.checks[i].finding, table.rows[i][1]),
                        Element("td", table.rows[i][2]));
  }
  return Frame(table, rows, "checks");
}

std::string Shortened(const std::string& name) {
  const auto starts_character = [](char byte) { return (byte & 0xc0) != 0x80; };
  size_t characters = 0;
  for (size_t at = 0; at < name.size(); ++at) {
    if (starts_character(name[at]) && ++characters > kLongestName) return name.substr(0, at) + "…";
  }
  return name;
}

std::string DrawRatios(const Samples& samples, const Comparison& comparison, RatioChart chart) {
  for (size_t cell = 0; cell < samples.cells.size(); ++cell) {
    const Ratio& ratio = comparison.cells[cell];
    if (samples.cells[cell].not_run.empty())
      chart.rows.push_back(
          {Shortened(samples.cells[cell].name), ratio.low, ratio.value, ratio.high});
  }
  if (chart.rows.empty()) return "";
  const Ratio& all = comparison.combined;
  chart.rows.push_back({"Combined", all.low, all.value, all.high, true});
  return ToSvg(chart);
}

Chart ByRepeat(const Samples& samples, size_t cell, const Metric& metric) {
  Chart chart{.title = fmt::format("{}, {}", metric.label, metric.unit), .x_label = "Repeat"};
  const uint64_t repeats = samples.plan.cells[cell].repeats;
  const uint64_t every = (repeats + kMostTickLabels - 1) / kMostTickLabels;
  for (uint64_t repeat = 1; repeat <= repeats; ++repeat)
    chart.ticks.push_back(repeat % every == 0 ? std::to_string(repeat) : "");
  constexpr std::array<size_t, kArms.size()> kColours = {3, 2, 0, 1};
  for (const Arm arm : kArms) {
    chart.series.push_back({std::string(Name(arm)), ValuesOf(samples, cell, arm, metric),
                            kColours[Index(arm)], arm == Arm::kCold || arm == Arm::kDiskOff});
  }
  return chart;
}

std::string RenderCell(const Samples& samples, size_t cell) {
  const Cell& spec = samples.plan.cells[cell];
  const std::vector<Chart> charts = {ByRepeat(samples, cell, *samples.plan.primary),
                                     ByRepeat(samples, cell, DecodeP99())};
  return Element("h2", spec.name + (spec.backend == Backend::kModelled ? " (modelled)" : "")) +
         Element("p", DescribeCell(samples, cell)) +
         Columns(Render(MetricsTable(samples, cell, Metrics(), "Metric")),
                 ToSvg(charts, kChartSize) +
                     Render(MetricsTable(samples, cell, PhaseMetrics(), "Time by phase, summed"))) +
         Element("p", "Order: " + OrderOfRuns(samples.cells[cell]), "note");
}

}  // namespace

std::string ToHtml(const Samples& samples, const Verdict& verdict) {
  const Plan& plan = samples.plan;
  std::string body =
      fmt::format("<h1>{} {}</h1>\n", Badge(verdict.finding, Headline(verdict.finding)),
                  EscapedForMarkup(plan.name));
  body += Element("p", Provenance(samples), "note") + RenderChecks(verdict);
  body += Columns(
      DrawRatios(samples, verdict.primary,
                 {plan.primary->label + ": candidate to current",
                  fmt::format("Lower is better; dashed: a gain of {:g}%", 100 * plan.min_gain),
                  1 - plan.min_gain}),
      DrawRatios(
          samples, verdict.decode,
          {"Decode p99: candidate to disk-off",
           fmt::format("Lower is better; dashed: the limit of {}", kDecodeLimit), kDecodeLimit}));
  body += Render(SummaryTable(samples, verdict), "summary") +
          Element("p", HowToRead(samples), "note") + Render(NotRunTable(samples)) +
          Render(ArmsTable(samples));
  for (size_t cell = 0; cell < samples.cells.size(); ++cell) {
    if (samples.cells[cell].not_run.empty()) body += RenderCell(samples, cell);
  }
  body += Element("h2", "Hashes") + Render(HashesTable(samples, true), "hashes");
  return fmt::format(
      "<!DOCTYPE html>\n<html lang=\"en\"><head><meta charset=\"utf-8\">"
      "<meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n"
      "{}<style>{}</style></head><body>\n{}</body></html>\n",
      Element("title", fmt::format("{}: {}", Headline(verdict.finding), plan.name)), kStyle, body);
}

}  // namespace kvtier::bench::gate
