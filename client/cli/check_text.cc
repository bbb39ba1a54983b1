#include <fmt/core.h>

#include "client/cli/output.h"

namespace kvtier {
namespace {

// A failed transfer is counted as taking a day.
constexpr double kFailedSeconds = 80000;

std::string Amount(const v1::Finding& finding, double value) {
  if (finding.unit() != "seconds") return fmt::format("{:.1f}%", value * 100);
  if (value >= kFailedSeconds) return "errors";
  return value >= 1 ? fmt::format("{:.2f} s", value) : fmt::format("{:.3g} ms", value * 1e3);
}

}  // namespace

std::string CheckText(const v1::CheckReply& check) {
  constexpr const char* kRow = "{:<18}{:<9}{:>10}{:>16}{:>10}\n";
  std::string text = fmt::format(kRow, "criterion", "verdict", "measured", "needs", "samples");
  for (const v1::Finding& finding : check.findings()) {
    text += fmt::format(
        kRow, finding.criterion(), finding.verdict(),
        finding.has_value() ? Amount(finding, finding.value()) : "-",
        (finding.unit() == "seconds" ? "under " : "over ") + Amount(finding, finding.limit()),
        finding.samples());
  }
  text += fmt::format("\nOver the last {:g} s: {}.", check.window_seconds(), check.verdict());
  return text + (check.verdict() == "no data"
                     ? fmt::format(" A criterion needs {} samples.\n", check.least_samples())
                     : "\n");
}

}  // namespace kvtier
