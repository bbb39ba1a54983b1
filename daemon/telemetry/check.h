// Computes the verdict of `kvtier check` from recent latencies and hits.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "daemon/telemetry/meter.h"

namespace kvtier::daemon {

// With fewer samples than this, a criterion's verdict is kNoData.
inline constexpr uint64_t kLeastSamples = 20;

// From best to worst.
enum class Verdict : uint8_t { kPass, kNoData, kFail };

inline std::string_view Name(Verdict verdict) {
  return NameFrom(verdict, {"pass", "no data", "fail"});
}

struct Finding {
  std::string criterion;
  Verdict verdict = Verdict::kNoData;
  uint64_t samples = 0;
  std::optional<double> value;  // Only with enough samples.
  double limit = 0;
  // A latency is in seconds and must stay under `limit`. A hit rate must exceed `limit`.
  bool is_latency = true;
};

// One finding for every criterion of every tier in `tiers`, and of the shared store. The list never
// follows from the samples, so a criterion without samples cannot drop out of the verdict.
std::vector<Finding> Judge(const Meter::Window& window, const std::vector<Tier>& tiers,
                           const Criteria& criteria, Time now);

Verdict Overall(const std::vector<Finding>& findings);

}  // namespace kvtier::daemon
