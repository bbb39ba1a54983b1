// The benchmarks' results as text for people and as JSON.
#pragma once

#include <string>

#include "bench/replay.h"
#include "bench/speed.h"

namespace kvtier::bench {

std::string ToText(const ReplayReport& report);
std::string ToJson(const ReplayReport& report);
absl::StatusOr<ReplayReport> ReplayReportFromJson(const std::string& text);

std::string ToText(const SpeedReport& report);
std::string ToJson(const SpeedReport& report);

}  // namespace kvtier::bench
