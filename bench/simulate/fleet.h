// A model of many nodes, coarse enough to run a thousand. docs/reference/fleet.md describes it.
#pragma once

#include "bench/simulate/generators.h"
#include "bench/simulate/prefix_runs.h"

namespace kvtier::bench {

struct Fleet {
  uint32_t nodes = 8;
  // Of the trace, which run at the same time and have no prefix in common.
  uint32_t copies = 1;
  Bytes cache;  // Of each node.
  Bytes store;  // Of the one shared store; zero for none.
  // Otherwise requests go to nodes at random.
  bool routed = false;
  uint32_t gpus = 1;  // A node prefills one request at a time, this many times as fast as one GPU.
};

struct FleetResult {
  Tokens input;
  Tokens local_hits;
  Tokens store_hits;
  Bytes fetched;
  Bytes uploaded;
  Bytes busiest_minute;     // Fetched and uploaded.
  uint64_t changes = 0;     // Blocks that entered or left a node's cache.
  double imbalance = 1;     // The busiest node's prefill time, over the mean.
  double wait_seconds = 0;  // The mean, of a request behind its node's other prefills.
};

// `runs` are those of the workload's trace. Equal arguments give equal results.
FleetResult SimulateFleet(const Workload& workload, const PrefixRuns& runs, const Fleet& fleet);

}  // namespace kvtier::bench
