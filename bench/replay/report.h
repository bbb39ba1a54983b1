// The result of `kvtier-bench replay`, as text for people and as JSON for programs.
#pragma once

#include <string>

#include "bench/replay/replay.h"

namespace kvtier::bench {

std::string ToText(const ReplayReport& report);
std::string ToJson(const ReplayReport& report);
absl::StatusOr<ReplayReport> ReplayReportFromJson(const std::string& text);

}  // namespace kvtier::bench
