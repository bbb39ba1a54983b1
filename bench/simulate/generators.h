// Seeded traffic for the simulator. docs/operating/policy.md describes each generator.
#pragma once

#include <algorithm>
#include <string>
#include <string_view>
#include <vector>

#include "bench/harness/trace.h"
#include "policy/prefill_curve.h"

namespace kvtier::bench {

// Takes PrefillCurve::Typical's shape unless the model's is known.
inline PrefillCurve PrefillOf(const ModelCosts& model) {
  const double first = Seconds(model.prefill_per_token);
  if (model.prefill_at_32k == Duration()) return PrefillCurve::Typical(first);
  return {first, std::max(Seconds(model.prefill_at_32k) - first, 0.0) / 32768};
}

struct Workload {
  std::string name;
  Trace trace;
  Tokens block = kTraceBlock;
  std::vector<ModelCosts> models;  // What TraceRequest::model counts.
  // A default stands in for a cost that neither the trace nor a flag gave.
  bool assumes_bytes = false;
  bool assumes_prefill = false;
};

std::vector<std::string> GeneratorNames();
// `name` is one of them. `usual` serves unless the generator is about different models.
Workload Generate(std::string_view name, uint64_t seed, ModelCosts usual);

}  // namespace kvtier::bench
