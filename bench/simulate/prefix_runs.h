#pragma once

#include <vector>

#include "bench/harness/trace.h"

namespace kvtier::bench {

// A trace's prefix tree, cut only where prompts part or end. Each request uses a run of blocks
// wholly or not at all, so a model can take a run as one item, of which there are far fewer.
struct PrefixRuns {
  static PrefixRuns Of(const Trace& trace);

  std::vector<uint32_t> blocks;              // By run.
  std::vector<std::vector<uint32_t>> paths;  // By request: its runs, in prompt order.
};

}  // namespace kvtier::bench
