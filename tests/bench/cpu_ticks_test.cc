#include "bench/harness/cpu_ticks.h"

#include <catch2/catch.hpp>
#include <sstream>

namespace kvtier::bench {
namespace {

CpuTicks Parsed(const std::string& text) {
  std::istringstream stat(text);
  return CpuTicks::Parse(stat);
}

TEST_CASE("the stolen share is of the time between two readings, with guests counted once") {
  const CpuTicks before = Parsed("cpu  100 0 50 900 10 0 5 35 40 0\ncpu0 1 1 1 1 1 1 1 1 1 1\n");
  const CpuTicks after = Parsed("cpu  200 0 80 910 20 0 5 85 90 0\ncpu0 2 2 2 2 2 2 2 2 2 2\n");
  CHECK((after - before).stolen_share() == 0.25);
  CHECK((after - after).stolen_share() == 0);
  CHECK(CpuTicks::Now().total > 0);
}

}  // namespace
}  // namespace kvtier::bench
