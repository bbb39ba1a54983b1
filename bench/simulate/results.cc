#include "bench/simulate/results.h"

#include <fmt/format.h>

#include <cmath>
#include <nlohmann/json.hpp>

#include "base/size_text.h"
#include "base/text.h"
#include "bench/harness/statistics.h"
#include "bench/simulate/model_flags.h"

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

Json JsonOf(const Workload& workload) {
  Json models;
  for (const ModelCosts& model : workload.models) {
    models.push_back({{"bytes_per_token", model.per_token.count()},
                      {"prefill_us", Seconds(model.prefill_per_token) * 1e6}});
  }
  return models;
}

Json JsonOf(const std::vector<SizeEstimate>& estimates) {
  Json list = Json::array();
  for (const SizeEstimate& estimate : estimates) {
    list.push_back({{"scale", estimate.scale},
                    {"hit_rate", estimate.hit_rate},
                    {"ram_hit_rate", estimate.ram_hit_rate}});
  }
  return list;
}

// A size in bytes means nothing while the bytes of a token are a guess.
std::optional<Bytes> SuggestedSize(const SimulatedCell& cell) {
  if (cell.workload->assumes_bytes || cell.result.sizing.enough == Bytes(0)) return std::nullopt;
  return cell.result.sizing.enough;
}

std::string Suggestion(const SimulatedCell& cell) {
  return fmt::format(
      "Suggested size: {} of SSD, or of RAM if there is no SSD. With it and a fast disk, lru "
      "gets\n{:.0f}% of the hits of an unlimited cache, whose hit rate is about {:.0f}%.\n",
      FormatSize(*SuggestedSize(cell)), 100 * Sizing::kEnoughOfAllHits,
      100 * cell.result.sizing.unlimited_hit_rate);
}

Json JsonOf(const SimulatedCell& cell, Duration good_ttft) {
  const SimulationResult& result = cell.result;
  const std::optional<Bytes> suggested = SuggestedSize(cell);
  return {{"modelled", true},
          {"workload", cell.workload->name},
          {"models", JsonOf(*cell.workload)},
          {"bytes_per_token_assumed", cell.workload->assumes_bytes},
          {"prefill_assumed", cell.workload->assumes_prefill},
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
           static_cast<double>(GoodRequests(result, good_ttft)) / result.span_seconds},
          {"lost_publish_share", result.sizing.lost_publishes},
          {"suggested_bytes", suggested ? Json(suggested->count()) : Json()},
          {"daemon_estimates", JsonOf(result.sizing.estimates)}};
}

std::string Time(double seconds) {
  return std::isnan(seconds) ? "-" : fmt::format("{:.3f}", seconds);
}

}  // namespace

std::string ToText(const std::vector<SimulatedCell>& cells, Duration good_ttft) {
  constexpr const char* kRow = "{:<9}{:>9}{:>10}{:>7}{:>10}{:>10}{:>11}{:>10}{:>10}{:>10}{:>9}\n";
  std::string text;
  std::string suggestion;
  for (const SimulatedCell& cell : cells) {
    const SimulationResult& result = cell.result;
    if (text.empty() || (&cell - 1)->workload != cell.workload) {
      text +=
          fmt::format("{}: {} requests, {:.0f} s of cold prefill\n", Quoted(cell.workload->name),
                      result.requests, result.cold_prefill_seconds);
      text += CostsText(*cell.workload);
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
    if (result.sizing.loses_publishes()) {
      text += fmt::format("  The SSD is too slow here: {:.0f}% of published segments are lost.\n",
                          100 * result.sizing.lost_publishes);
    }
    if (suggestion.empty() && SuggestedSize(cell)) suggestion = Suggestion(cell);
    if (&cell == &cells.back() || (&cell + 1)->workload != cell.workload)
      text += std::exchange(suggestion, {}) + "\n";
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
