#include "bench/gate/report.h"

#include <fmt/format.h>

#include <algorithm>

#include "absl/strings/ascii.h"
#include "base/size_text.h"
#include "bench/gate/metrics.h"
#include "bench/harness/statistics.h"

namespace kvtier::bench::gate {
namespace {

struct Table {
  std::vector<std::string> header;
  std::vector<std::vector<std::string>> rows;
  size_t text_columns = SIZE_MAX;  // The columns after these hold numbers.
};

std::string Escaped(std::string_view text) {
  constexpr std::string_view kMarkup = "\\`*_[]<>|#~&$";
  std::string escaped;
  for (const char c : text) {
    if (kMarkup.find(c) != std::string_view::npos) escaped += '\\';
    escaped += absl::ascii_iscntrl(c) ? ' ' : c;
  }
  return escaped;
}

std::string Row(const std::vector<std::string>& cells) {
  std::string row = "|";
  for (const std::string& cell : cells) row += " " + Escaped(cell) + " |";
  return row + "\n";
}

std::string Render(const Table& table) {
  if (table.rows.empty()) return "";
  std::string text = "\n" + Row(table.header) + "|";
  for (size_t column = 0; column < table.header.size(); ++column)
    text += column < table.text_columns ? "---|" : "--:|";
  text += "\n";
  for (const std::vector<std::string>& row : table.rows) text += Row(row);
  return text;
}

// At least three significant digits, and never an exponent.
std::string Number(double value) {
  if (!std::isfinite(value)) return "–";
  const int decimals =
      value <= 0 ? 0 : std::clamp(2 - static_cast<int>(std::floor(std::log10(value))), 0, 3);
  return fmt::format("{:.{}f}", value, decimals);
}

double MedianOf(const Samples& samples, size_t cell, Arm arm, const Metric& metric) {
  std::vector<double> values = ValuesOf(samples, cell, arm, metric);
  std::erase_if(values, [](double value) { return std::isnan(value); });
  return Median(std::move(values));
}

// The shares of the timed prompts' tokens that each tier had.
std::string HitShares(const Samples& samples, size_t cell, Arm arm) {
  TierTokens hits{};
  uint64_t tokens = 0;
  for (uint64_t repeat = 0; repeat < samples.plan.cells[cell].repeats; ++repeat) {
    const std::optional<CompleteRun> run = FindComplete(samples, cell, arm, repeat);
    if (!run) continue;
    for (const RequestSample& request : run->timed().requests) {
      tokens += request.prompt_tokens;
      for (const Tier tier : kTiers) hits[Index(tier)] += request.hit_tokens[Index(tier)];
    }
  }
  std::vector<std::string> shares;
  for (const Tier tier : kTiers) {
    if (hits[Index(tier)] == 0 || tokens == 0) continue;
    shares.push_back(
        fmt::format("{} {:.0f}%", absl::AsciiStrToUpper(std::string(Name(tier))),
                    100 * static_cast<double>(hits[Index(tier)]) / static_cast<double>(tokens)));
  }
  return shares.empty() ? "none" : fmt::format("{}", fmt::join(shares, ", "));
}

std::string FlagsOf(const ArmSpec& arm) { return fmt::format("{}", fmt::join(arm.flags, " ")); }

// Equal for two arms only if every run of both gave the same outputs.
std::string OutputsOf(const CellRecord& cell, Arm arm) {
  std::vector<std::string> distinct;
  for (const Run& run : cell.runs) {
    if (run.trial != Trial::kTimed || run.arm != arm) continue;
    std::string outputs;
    for (const Batch& batch : run.batches) {
      for (const RequestSample& request : batch.requests) outputs += request.output + "\n";
    }
    if (std::ranges::count(distinct, outputs) == 0) distinct.push_back(std::move(outputs));
  }
  return fmt::format("{}\n", fmt::join(distinct, "\n"));
}

// The arms in the order in which they ran, with " | " between repeats.
std::string OrderOfRuns(const CellRecord& cell) {
  std::string order;
  uint64_t repeat = 0;
  for (const Run& run : cell.runs) {
    if (run.trial != Trial::kTimed) continue;
    if (!order.empty()) order += run.repeat == repeat ? ", " : " | ";
    order += Name(run.arm);
    repeat = run.repeat;
  }
  return order;
}

Table CellHashesTable(const CellRecord& cell) {
  Table table{{"Of", "SHA-256"}, {{"Workload", cell.workload_sha256}}};
  if (!cell.model_sha256.empty()) table.rows.push_back({"Weights and tokens", cell.model_sha256});
  const std::string cold = OutputsOf(cell, Arm::kCold);
  const bool all_equal =
      std::ranges::all_of(kArms, [&](Arm arm) { return OutputsOf(cell, arm) == cold; });
  if (all_equal) {
    table.rows.push_back({"Outputs of every arm", HexSha256(cold)});
    return table;
  }
  for (const Arm arm : kArms)
    table.rows.push_back(
        {fmt::format("Outputs of {}", Name(arm)), HexSha256(OutputsOf(cell, arm))});
  return table;
}

std::string_view Headline(Finding finding) {
  return NameFrom(finding, {"Promoted", "No verdict", "Rejected"});
}

std::string Provenance(const Samples& samples) {
  return fmt::format("{}, run {} on {}.", samples.header.plan_file, samples.header.started,
                     samples.header.machine);
}

std::string Source(const Cell& cell, const Metric& metric) {
  return cell.is_modelled() && metric.times_engine ? "modelled" : "measured";
}

std::string HowToRead(const Samples& samples) {
  return fmt::format(
      "Values are medians over the repeats. A ratio is the candidate's cost to the other arm's, "
      "paired by repeat, so under 1 is better{}. Intervals are at {:g}%, and the combined decode "
      "interval at {:g}%. Hits are shares of the timed prompts' tokens. Hits are always measured, "
      "and so are "
      "the times and ratios of a cell that runs a real model. Only those cells are combined: a "
      "modelled cell can stop a promotion, but cannot earn one.",
      samples.plan.primary->better == Better::kHigher ? " (the rate is inverted)" : "",
      100 * samples.plan.confidence, 100 * kDecodeConfidence);
}

Table ChecksTable(const Verdict& verdict) {
  Table table{{"Check", "Finding", "Why"}};
  for (const Check& check : verdict.checks) {
    table.rows.push_back({check.name,
                          std::string(NameFrom(check.finding, {"pass", "no verdict", "fail"})),
                          check.detail});
  }
  return table;
}

Table SummaryTable(const Samples& samples, const Verdict& verdict) {
  const Metric& primary = *samples.plan.primary;
  Table table{.header = {"Cell", "Backend", "Times", "Current's hits", "Candidate's hits"},
              .text_columns = 5};
  for (const Arm arm : kArms)
    table.header.push_back(fmt::format("{}, {}", Name(arm), primary.unit));
  table.header.push_back(primary.label + " to current");
  table.header.emplace_back("Decode p99 to disk-off");
  for (size_t cell = 0; cell < samples.cells.size(); ++cell) {
    if (!samples.cells[cell].not_run.empty()) continue;
    std::vector<std::string> row = {
        samples.cells[cell].name, std::string(Name(samples.plan.cells[cell].backend)),
        Source(samples.plan.cells[cell], primary), HitShares(samples, cell, Arm::kCurrent),
        HitShares(samples, cell, Arm::kCandidate)};
    for (const Arm arm : kArms) row.push_back(Number(MedianOf(samples, cell, arm, primary)));
    row.push_back(ToText(verdict.primary.cells[cell]));
    row.push_back(ToText(verdict.decode.cells[cell]));
    table.rows.push_back(std::move(row));
  }
  if (table.rows.size() > 1 && verdict.primary.combined.known()) {
    std::vector<std::string>& combined = table.rows.emplace_back(table.header.size() - 2);
    combined[0] = "Combined";
    combined[2] = "measured";
    combined.push_back(ToText(verdict.primary.combined));
    combined.push_back(ToText(verdict.decode.combined));
  }
  return table;
}

Table NotRunTable(const Samples& samples) {
  Table table{{"Not run", "Required", "Reason"}};
  for (size_t cell = 0; cell < samples.cells.size(); ++cell) {
    const CellRecord& record = samples.cells[cell];
    if (record.not_run.empty()) continue;
    table.rows.push_back(
        {record.name, samples.plan.cells[cell].required ? "yes" : "no", record.not_run});
  }
  return table;
}

Table ArmsTable(const Samples& samples) {
  Table table{{"Arm", "Binary", "Settings"}, {{"cold", "none", ""}}};
  for (const Arm arm : kArmsWithDaemon) {
    const ArmSpec& spec = samples.plan.arms[arm];
    table.rows.push_back({std::string(Name(arm)), spec.binary.empty() ? "kvtierd" : spec.binary,
                          (spec.flags.empty() ? "defaults" : FlagsOf(spec)) +
                              (arm == Arm::kDiskOff ? ", with no SSD" : "")});
  }
  return table;
}

Table HashesTable(const Samples& samples) {
  const Header& header = samples.header;
  Table table{{"Of", "SHA-256"},
              {{"Samples", samples.sha256},
               {"Plan", HexSha256(header.plan_text)},
               {"kvtier-bench", header.gate_sha256}}};
  for (const auto& [arm, sha256] : header.binary_sha256)
    table.rows.push_back({"Binary of " + arm, sha256});
  return table;
}

std::string DescribePrompts(const Cell& cell) {
  const WorkloadSpec& load = cell.workload;
  if (!load.trace.empty()) {
    return fmt::format("The prompts replay {}, with each block of {} tokens scaled to {}",
                       load.trace, load.trace_block.count() * load.blocks_per_segment,
                       cell.segment.count());
  }
  return fmt::format(
      "Prefixes of {} tokens and suffixes of {}; growth {}, order {}, repetition {:g}%",
      load.prefix.count(), load.suffix.count(), Name(load.growth), Name(load.order),
      100 * load.repetition);
}

std::string DescribeCell(const Samples& samples, size_t index) {
  const Cell& cell = samples.plan.cells[index];
  const CellRecord& record = samples.cells[index];
  return fmt::format(
      "{}. {} requests, of which {} warm up, {} at a time. {}. Outputs of {} tokens; restart {}. "
      "{} of distinct KV on {} of RAM and {} of SSD, a pressure of {:.2g}.",
      record.engine, cell.workload.requests, cell.warmup, cell.concurrency, DescribePrompts(cell),
      cell.output.count(), Name(cell.restart), FormatSize(Bytes(record.distinct_kv_bytes)),
      FormatSize(cell.ram), FormatSize(Bytes(record.ssd_bytes)),
      static_cast<double>(record.distinct_kv_bytes) / static_cast<double>(record.ssd_bytes));
}

// Each arm's median over the repeats. Leaves out metrics that no arm has.
Table MetricsTable(const Samples& samples, size_t cell, std::span<const Metric> metrics,
                   const std::string& title) {
  Table table{.header = {title, "Source"}, .text_columns = 2};
  for (const Arm arm : kArms) table.header.emplace_back(Name(arm));
  for (const Metric& metric : metrics) {
    std::vector<std::string> row = {fmt::format("{}, {}", metric.label, metric.unit),
                                    Source(samples.plan.cells[cell], metric)};
    bool any = false;
    for (const Arm arm : kArms) {
      const double median = MedianOf(samples, cell, arm, metric);
      any = any || !std::isnan(median);
      row.push_back(Number(median));
    }
    if (any) table.rows.push_back(std::move(row));
  }
  return table;
}

}  // namespace

std::string Summary(const Samples& samples, const Verdict& verdict) {
  return fmt::format("# {}: {}\n\n{}\n{}{}{}\n{}\n{}{}", Headline(verdict.finding),
                     Escaped(samples.plan.name), Escaped(Provenance(samples)),
                     Render(ChecksTable(verdict)), Render(SummaryTable(samples, verdict)),
                     Render(NotRunTable(samples)), Escaped(HowToRead(samples)),
                     Render(ArmsTable(samples)), Render(HashesTable(samples)));
}

std::string CellDetails(const Samples& samples) {
  std::string text;
  for (size_t cell = 0; cell < samples.cells.size(); ++cell) {
    const CellRecord& record = samples.cells[cell];
    if (!record.not_run.empty()) continue;
    text +=
        fmt::format("\n## {}{}\n\n{}\n\nOrder: {}\n{}{}{}", Escaped(record.name),
                    samples.plan.cells[cell].is_modelled() ? " (modelled)" : "",
                    Escaped(DescribeCell(samples, cell)), Escaped(OrderOfRuns(record)),
                    Render(MetricsTable(samples, cell, Metrics(), "Metric")),
                    Render(MetricsTable(samples, cell, PhaseMetrics(), "Time by phase, summed")),
                    Render(CellHashesTable(record)));
  }
  return text;
}

}  // namespace kvtier::bench::gate
