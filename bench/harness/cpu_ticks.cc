#include "bench/harness/cpu_ticks.h"

#include <array>
#include <fstream>
#include <numeric>
#include <string>

namespace kvtier::bench {

CpuTicks CpuTicks::Now() {
  std::ifstream stat("/proc/stat");
  return Parse(stat);
}

CpuTicks CpuTicks::Parse(std::istream& stat) {
  std::string label;
  stat >> label;
  // Steal is the eighth. The two for guests that follow are already part of the first two.
  std::array<int64_t, 8> states{};
  for (int64_t& ticks : states) stat >> ticks;
  return {std::reduce(states.begin(), states.end()), states.back()};
}

}  // namespace kvtier::bench
