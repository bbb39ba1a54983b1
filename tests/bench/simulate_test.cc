// These compare modelled figures, which do not depend on the machine.
#include "bench/harness/statistics.h"
#include "bench/simulate/simulation.h"
#include "tests/support/checks.h"

namespace kvtier::bench {
namespace {

Workload Traffic(std::string_view name) {
  return Generate(name, 7, {KiB(128), std::chrono::microseconds(200)});
}

SimulatedNode NodeWith(PolicyKind policy) { return {GiB(16), GiB(128), {policy}}; }

TEST_CASE("benefit saves what lru does on every generator and far more among mixed models") {
  const std::string name = GENERATE(from_range(GeneratorNames()));
  CAPTURE(name);
  const Workload workload = Traffic(name);
  const SimulationResult lru = Must(Simulate(workload, NodeWith(PolicyKind::kLru)));
  const SimulationResult benefit = Must(Simulate(workload, NodeWith(PolicyKind::kBenefit)));
  CHECK(benefit.requests == workload.trace.size());
  CHECK(lru.saved_prefill_seconds > 0);
  CHECK(benefit.saved_prefill_seconds >=
        (name == "mixed" ? 1.5 : 0.99) * lru.saved_prefill_seconds);
  CHECK(benefit.ssd_written < lru.ssd_written);
}

// Finding out that an SSD is useless moves a few segments, after which the two runs differ by
// chance.
TEST_CASE("a saturated SSD beats none and a useless one costs next to nothing") {
  const auto [name, speed, most] =
      GENERATE(table<std::string, Bytes, double>({{"turns", MiB(50), 1.002},
                                                  {"zipf", MiB(400), 1.002},
                                                  {"zipf", MiB(900), 1},
                                                  {"concurrent", MiB(900), 1}}));
  CAPTURE(name, speed);
  const Workload workload = Traffic(name);
  SimulatedNode node = NodeWith(PolicyKind::kBenefit);
  node.speeds.ssd_read = node.speeds.ssd_write = speed;
  const double with_ssd = Mean(Must(Simulate(workload, node)).ttfts);
  node.ssd = {};
  CHECK(with_ssd <= most * Mean(Must(Simulate(workload, node)).ttfts));
}

TEST_CASE("equal inputs give equal decisions") {
  const auto run = [] { return Must(Simulate(Traffic("mixed"), NodeWith(PolicyKind::kBenefit))); };
  const SimulationResult first = run();
  const SimulationResult second = run();
  CHECK(first.ttfts == second.ttfts);
  CHECK(first.ssd_written == second.ssd_written);
  CHECK(first.last_decisions.size() == DecisionLog::kCapacity);
  CHECK(std::ranges::equal(
      first.last_decisions, second.last_decisions, [](const Decision& a, const Decision& b) {
        return a.time == b.time && a.action == b.action && a.reason == b.reason &&
               a.bytes == b.bytes && a.terms.score == b.terms.score;
      }));
}

}  // namespace
}  // namespace kvtier::bench
