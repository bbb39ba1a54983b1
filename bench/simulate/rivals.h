// Well-known cache policies that the daemon does not offer, to compare its own with.
#pragma once

#include <string>
#include <vector>

#include "bench/simulate/simulation.h"

namespace kvtier::bench {

std::vector<std::string> RivalNames();

// Runs a rival on one ideal tier as large as the node's RAM and SSD together. A block counts as
// written when it enters the policy's main part, so ARC, which has no other, writes every block.
// Each rival is made aware of prefixes: a prompt's head counts as more recent than its end, and a
// victim that later blocks depend on gives up the last of those instead.
SimulationResult SimulateRival(std::string_view name, const Workload& workload,
                               const SimulatedNode& node);

}  // namespace kvtier::bench
