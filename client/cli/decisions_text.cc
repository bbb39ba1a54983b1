#include <fmt/format.h>

#include "base/text.h"
#include "client/cli/output.h"

namespace kvtier {
namespace {

std::string Term(bool present, double value) {
  if (!present) return "-";
  return value >= 1000 && value < 1e7 ? fmt::format("{:.0f}", value) : fmt::format("{:.3g}", value);
}

}  // namespace

std::string DecisionsText(const v1::DecisionsReply& reply) {
  if (reply.decisions().empty())
    return "No decisions yet: no worker has published or hit anything.\n";
  constexpr const char* kRow =
      "{:>7} {:<8}{:<4}{:>5}{:>10}  {:<20}{:>9}{:>10}{:>10}{:>9}{:>10}{:>10}  {}\n";
  std::string text =
      fmt::format(kRow, "s ago", "action", "tier", "segs", "bytes", "reason", "reuse", "prefill s",
                  "restore s", "queue s", "score", "to beat", "model");
  for (const v1::Decision& row : reply.decisions()) {
    text += fmt::format(
        kRow, fmt::format("{:.1f}", row.seconds_ago()), row.action(), row.tier(), row.segments(),
        Size(row.bytes()), row.reason(), Term(row.has_reuse_probability(), row.reuse_probability()),
        Term(row.has_prefill_seconds(), row.prefill_seconds()),
        Term(row.has_restore_seconds(), row.restore_seconds()),
        Term(row.has_queue_seconds(), row.queue_seconds()), Term(row.has_score(), row.score()),
        Term(row.has_threshold(), row.threshold()), Quoted(row.model()));
  }
  return text;
}

}  // namespace kvtier
