#include "bench/simulate/results.h"

#include <fmt/format.h>

#include <cmath>
#include <nlohmann/json.hpp>

#include "base/size_text.h"
#include "base/text.h"
#include "bench/harness/statistics.h"

namespace kvtier::bench {
namespace {

using Json = nlohmann::ordered_json;

uint64_t GoodRequests(const SimulationResult& result, Duration good_ttft) {
  return std::ranges::count_if(result.ttfts,
                               [&](double ttft) { return ttft <= Seconds(good_ttft); });
}

Json SummaryOf(const std::vector<double>& samples) {
  return {{"mean", Mean(samples)},
          {"p50", Quantile(samples, 0.5)},
          {"p95", Quantile(samples, 0.95)},
          {"p99", Quantile(samples, 0.99)}};
}

Json JsonOf(const SimulatedCell& cell, Duration good_ttft) {
  const SimulationResult& result = cell.result;
  return {{"modelled", true},
          {"workload", cell.workload},
          {"policy", cell.policy},
          {"ram_bytes", cell.node.ram.count()},
          {"ssd_bytes", cell.node.ssd.count()},
          {"requests", result.requests},
          {"input_tokens", result.input_tokens.count()},
          {"hit_tokens", result.hits.total().count()},
          {"hit_tokens_by_tier", result.hits.ByTierName()},
          {"declined_hits", result.declined_hits},
          {"ssd_written_bytes", result.ssd_written.count()},
          {"cold_prefill_seconds", result.cold_prefill_seconds},
          {"saved_prefill_seconds", result.saved_prefill_seconds},
          {"hit_value_seconds", result.saved_prefill_seconds - result.restore_seconds},
          {"ttft_seconds", SummaryOf(result.ttfts)},
          {"hit_ttft_seconds", SummaryOf(result.hit_ttfts)},
          {"good_requests", GoodRequests(result, good_ttft)},
          {"goodput_per_second",
           static_cast<double>(GoodRequests(result, good_ttft)) / result.span_seconds}};
}

std::string Time(double seconds) {
  return std::isnan(seconds) ? "-" : fmt::format("{:.3f}", seconds);
}

}  // namespace

std::string ToText(const std::vector<SimulatedCell>& cells, Duration good_ttft) {
  constexpr const char* kRow = "{:<9}{:>9}{:>10}{:>7}{:>10}{:>10}{:>11}{:>10}{:>10}{:>10}{:>9}\n";
  std::string text;
  for (const SimulatedCell& cell : cells) {
    const SimulationResult& result = cell.result;
    if (text.empty() || (&cell - 1)->workload != cell.workload) {
      text += fmt::format("{}: {} requests, {:.0f} s of cold prefill\n", Quoted(cell.workload),
                          result.requests, result.cold_prefill_seconds);
      text += fmt::format(kRow, "policy", "ram", "ssd", "hits", "saved s", "value s", "written",
                          "TTFT s", "on hit s", "p99 s", "goodput");
    }
    text +=
        fmt::format(kRow, cell.policy, FormatSize(cell.node.ram), FormatSize(cell.node.ssd),
                    Percent(result.hits.total().count(), result.input_tokens.count()),
                    fmt::format("{:.0f}", result.saved_prefill_seconds),
                    fmt::format("{:.0f}", result.saved_prefill_seconds - result.restore_seconds),
                    FormatSize(result.ssd_written), Time(Mean(result.ttfts)),
                    Time(Mean(result.hit_ttfts)), Time(Quantile(result.ttfts, 0.99)),
                    Percent(GoodRequests(result, good_ttft), result.requests));
    if (&cell == &cells.back() || (&cell + 1)->workload != cell.workload) text += "\n";
  }
  return text + fmt::format(
                    "All times are modelled. Value is the prefill saved less the restores. Goodput "
                    "is the share "
                    "of\nrequests with a TTFT of at most {:g} s.\n",
                    Seconds(good_ttft));
}

std::string ToJson(const std::vector<SimulatedCell>& cells, Duration good_ttft) {
  Json list;
  for (const SimulatedCell& cell : cells) list.push_back(JsonOf(cell, good_ttft));
  return (cells.size() == 1 ? list.front() : list)
             .dump(2, ' ', false, Json::error_handler_t::replace) +
         "\n";
}

}  // namespace kvtier::bench
