// Seeded traffic for the simulator. docs/operating/policy.md describes each generator.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "bench/harness/trace.h"

namespace kvtier::bench {

struct ModelCosts {
  Bytes per_token;
  Duration prefill_per_token{};  // For a prompt's first token; later ones cost more.
};

struct Workload {
  std::string name;
  Trace trace;
  Tokens block = kTraceBlock;
  std::vector<ModelCosts> models;  // What TraceRequest::model counts.
};

std::vector<std::string> GeneratorNames();
// `name` is one of them. `usual` serves unless the generator is about different models.
Workload Generate(std::string_view name, uint64_t seed, ModelCosts usual);

}  // namespace kvtier::bench
