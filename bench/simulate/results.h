// Simulations side by side: as text for people, as JSON and as a plot.
#pragma once

#include <string>
#include <vector>

#include "bench/simulate/simulation.h"

namespace kvtier::bench {

struct SimulatedCell {
  const Workload* workload;
  std::string policy;
  SimulatedNode node;
  SimulationResult result;
};

// A request counts towards goodput if its TTFT is at most `good_ttft`.
std::string ToText(const std::vector<SimulatedCell>& cells, Duration good_ttft);
// An object for one cell, and otherwise a list of them.
std::string ToJson(const std::vector<SimulatedCell>& cells, Duration good_ttft);
// Against the SSD's size, or the RAM's if only that varies.
std::string ToSvg(const std::vector<SimulatedCell>& cells);

}  // namespace kvtier::bench
