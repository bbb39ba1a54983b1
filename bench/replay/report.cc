#include <nlohmann/json.hpp>

#include "base/errors.h"
#include "base/size_text.h"
#include "base/text.h"
#include "bench/replay/replay.h"

namespace kvtier::bench {

using Json = nlohmann::ordered_json;

ReplayReport& ReplayReport::operator+=(const ReplayReport& other) {
  requests += other.requests;
  input_tokens += other.input_tokens;
  for (const Tier tier : kTiers) hits[tier] += other.hits[tier];
  compared += other.compared;
  wrong_segments += other.wrong_segments;
  failed_requests += other.failed_requests;
  if (first_failure.empty()) first_failure = other.first_failure;
  return *this;
}

std::string ToText(const ReplayReport& report) {
  const uint64_t input = report.input_tokens.count();
  std::string text = fmt::format(
      "Requests:     {} in {:.1f} s, {} failed\nInput tokens: {}\nHit tokens:   {} ({})\n",
      report.requests, Seconds(report.time), report.failed_requests, input,
      report.hits.total().count(), Percent(report.hits.total().count(), input));
  for (const Tier tier : kTiers) {
    const uint64_t hit = report.hits[tier].count();
    if (hit > 0)
      text += fmt::format("  from {}:   {} ({})\n", Name(tier), hit, Percent(hit, input));
  }
  return text + fmt::format("Compared:     {}, {} wrong segments\nSSD written:  {}\n",
                            FormatSize(report.compared), report.wrong_segments,
                            FormatSize(report.ssd_written));
}

std::string ToJson(const ReplayReport& report) {
  const Json json = {{"requests", report.requests},
                     {"input_tokens", report.input_tokens.count()},
                     {"hit_tokens", report.hits.total().count()},
                     {"hit_tokens_by_tier", report.hits.ByTierName()},
                     {"ssd_written_bytes", report.ssd_written.count()},
                     {"compared_bytes", report.compared.count()},
                     {"wrong_segments", report.wrong_segments},
                     {"failed_requests", report.failed_requests},
                     {"seconds", Seconds(report.time)}};
  return json.dump(2) + "\n";
}

absl::StatusOr<ReplayReport> ReplayReportFromJson(const std::string& text) {
  try {
    const Json json = Json::parse(text);
    const auto count = [&](const char* name) { return json.at(name).get<uint64_t>(); };
    ReplayReport report{.requests = count("requests"),
                        .input_tokens = Tokens(count("input_tokens")),
                        .compared = Bytes(count("compared_bytes")),
                        .wrong_segments = count("wrong_segments"),
                        .failed_requests = count("failed_requests")};
    for (const Tier tier : kTiers)
      report.hits[tier] =
          Tokens(json.at("hit_tokens_by_tier").at(std::string(Name(tier))).get<uint64_t>());
    return report;
  } catch (const Json::exception& error) {
    return Invalid("not a replay report: {}", error.what());
  }
}

}  // namespace kvtier::bench
