// Runs a workload through the daemon's own cache core, with modelled devices and engines.
#pragma once

#include "bench/simulate/generators.h"
#include "bench/simulate/modelled_tiers.h"
#include "policy/sizing/size_estimator.h"

namespace kvtier::bench {

struct SimulatedNode {
  Bytes ram;
  Bytes ssd;  // The whole budget, as for kvtierd.
  PolicyConfig policy;
  DeviceSpeeds speeds;
  // Transfers take no time and the index no space.
  bool ideal_devices = false;
  // Each request, and the writes that it causes, end before the next begins. Otherwise requests
  // come at their own times and overlap, and no prefill waits for another.
  bool settle = false;
};

struct SimulationResult {
  // Counts a request that took `restore` seconds to restore `have` tokens, apart from the tiers of
  // its hit. Returns the seconds that it takes to prefill the rest.
  double Count(const TraceRequest& request, const ModelCosts& model, Tokens have, double restore);

  uint64_t requests = 0;
  Tokens input_tokens;
  HitTokens hits;
  uint64_t declined_hits = 0;
  Bytes ssd_written;
  double cold_prefill_seconds = 0;  // With no cache at all.
  double saved_prefill_seconds = 0;
  double restore_seconds = 0;
  std::vector<double> ttfts;
  std::vector<double> hit_ttfts;
  double span_seconds = 0;
  std::deque<Decision> last_decisions;
  // What the daemon's status would say of the whole run. A rival has none.
  Sizing sizing;
};

// Each request restores what Acquire grants, prefills the rest, reports that time and publishes.
// Equal arguments give equal results.
absl::StatusOr<SimulationResult> Simulate(const Workload& workload, const SimulatedNode& node);

}  // namespace kvtier::bench
