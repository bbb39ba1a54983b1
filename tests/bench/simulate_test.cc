// These compare modelled figures, which do not depend on the machine.
#include <numeric>
#include <random>

#include "bench/harness/statistics.h"
#include "bench/simulate/fleet.h"
#include "bench/simulate/rivals.h"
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
  CHECK(benefit.ssd_written < lru.ssd_written / (name == "one-shot" ? 4 : 1));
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

// Each request is a list of block ids.
Workload WorkloadOf(const std::vector<std::vector<uint64_t>>& requests) {
  Workload workload{"test", {}, kTraceBlock, {{KiB(2), std::chrono::microseconds(200)}}};
  for (const std::vector<uint64_t>& ids : requests)
    workload.trace.push_back({kTraceBlock * ids.size(), ids});
  return workload;
}

TEST_CASE("where few prompts return and nothing tells them apart benefit hits as lru does") {
  std::vector<std::vector<uint64_t>> requests;
  std::mt19937 random(1);
  for (uint64_t id = 300; id < 8000; ++id) {
    requests.push_back({id, 0});
    if (random() % 16 == 0) requests.push_back({id - random() % 300, 0});
  }
  const auto hits = [&](PolicyKind policy) {
    const SimulatedNode node{MiB(100), MiB(800), {policy}, {}, true};
    return static_cast<double>(Must(Simulate(WorkloadOf(requests), node)).hits.total().count());
  };
  CHECK(hits(PolicyKind::kBenefit) >= 0.995 * hits(PolicyKind::kLru));
}

TEST_CASE("benefit learns which prompts return and writes only those") {
  std::vector<std::vector<uint64_t>> requests;
  for (uint64_t id = 200; id < 4200; ++id) {
    requests.push_back({id, 0});
    if (id % 4 != 0) requests.back().resize(8);
    if (id % 4 == 0) requests.push_back({id - 200, 0});
  }
  const auto run = [&](PolicyKind policy) {
    return Must(Simulate(WorkloadOf(requests), {MiB(32), MiB(256), {policy}, {}, true}));
  };
  const SimulationResult lru = run(PolicyKind::kLru);
  const SimulationResult benefit = run(PolicyKind::kBenefit);
  CHECK(lru.hits.total() == Tokens(0));
  CHECK(benefit.hits.total() > kTraceBlock * 1600);  // Of 1,900.
  CHECK(benefit.ssd_written < lru.ssd_written / 5);
}

TEST_CASE("each rival keeps to its capacity and keeps a favourite through a scan") {
  const std::string name = GENERATE(from_range(RivalNames()));
  CAPTURE(name);
  const auto hit_blocks = [&](const std::vector<std::vector<uint64_t>>& requests) {
    return SimulateRival(name, WorkloadOf(requests), {MiB(10), MiB(90)}).hits.total() / kTraceBlock;
  };
  std::vector<uint64_t> long_prompt(150);
  std::iota(long_prompt.begin(), long_prompt.end(), 0);
  const uint64_t head = hit_blocks({long_prompt, long_prompt});
  CHECK(head >= 90);
  CHECK(head <= 100);

  std::vector<std::vector<uint64_t>> scan(3, {1, 2, 3});
  for (uint64_t id = 10; id < 310; ++id) scan.push_back({id});
  scan.push_back({1, 2, 3});
  CHECK(hit_blocks(scan) == 9);
}

double RateOf(Tokens hits, Tokens input) {
  return static_cast<double>(hits.count()) / static_cast<double>(input.count());
}

TEST_CASE("the estimates at other sizes are within 3 points of simulations at those sizes") {
  const auto [name, policy, ssd] =
      GENERATE(table<std::string, PolicyKind, Bytes>({{"turns", PolicyKind::kLru, Bytes()},
                                                      {"mixed", PolicyKind::kLru, GiB(128)},
                                                      {"zipf", PolicyKind::kLru, GiB(128)},
                                                      {"zipf", PolicyKind::kBenefit, GiB(128)}}));
  CAPTURE(name, Name(policy));
  const Workload workload = Traffic(name);
  const Sizing sizing = Must(Simulate(workload, {GiB(16), ssd, {policy}, {}, true})).sizing;
  REQUIRE(sizing.estimates.size() == 4);
  CHECK(sizing.estimates.back().hit_rate > sizing.estimates.front().hit_rate + 0.15);
  for (const auto& [scale, sizes, hit_rate, ram_hit_rate] : sizing.estimates) {
    if (scale == 1) continue;
    const SimulationResult at =
        Must(Simulate(workload, {sizes.ram, sizes.ssd, {policy}, {}, true}));
    CHECK(hit_rate == Approx(RateOf(at.hits.total(), at.input_tokens)).margin(0.03));
    if (policy == PolicyKind::kLru)
      CHECK(ram_hit_rate == Approx(RateOf(at.hits[Tier::kRam], at.input_tokens)).margin(0.03));
  }
}

TEST_CASE("an SSD that cannot keep up is noticed") {
  SimulatedNode node = NodeWith(PolicyKind::kLru);
  CHECK_FALSE(Must(Simulate(Traffic("turns"), node)).sizing.loses_publishes());
  node.speeds.ssd_write = MiB(50);
  CHECK(Must(Simulate(Traffic("turns"), node)).sizing.loses_publishes());
}

TEST_CASE("a fleet of one node hits as the daemon's core does") {
  const Workload workload = Traffic(GENERATE("turns", "mixed"));
  const SimulationResult core = Must(Simulate(workload, {GiB(64), {}, {}, {}, true}));
  const FleetResult fleet =
      SimulateFleet(workload, PrefixRuns::Of(workload.trace), {.nodes = 1, .cache = GiB(64)});
  CHECK(RateOf(fleet.local_hits, fleet.input) ==
        Approx(RateOf(core.hits.total(), core.input_tokens)).margin(0.02));
}

TEST_CASE("a router or a store wins back the hits that spreading requests loses") {
  const Workload workload = Traffic("turns");
  const PrefixRuns runs = PrefixRuns::Of(workload.trace);
  const Bytes ample = GiB(1 << 20);
  const FleetResult alone = SimulateFleet(workload, runs, {.nodes = 1, .cache = ample});
  const auto run = [&](Bytes store, bool routed) {
    return SimulateFleet(workload, runs, {16, /*copies=*/2, ample, store, routed, /*gpus=*/8});
  };
  const Tokens all = alone.local_hits * 2;
  CHECK(run({}, false).local_hits < all / 2);
  CHECK(RateOf(run({}, true).local_hits, all) > 0.9);
  const FleetResult shared = run(ample, false);
  CHECK(shared.local_hits + shared.store_hits == all);
  CHECK(shared.fetched == KiB(128) * shared.store_hits.count());
  CHECK(shared.uploaded == MiB(64) * alone.changes * 2);
}

TEST_CASE("a router sends a popular prefix to more nodes when its node is busy") {
  Workload busy = WorkloadOf(std::vector<std::vector<uint64_t>>(400, {1, 2}));
  for (TraceRequest& request : busy.trace) request.input += Tokens(500);
  const Fleet fleet{.nodes = 8, .cache = GiB(1), .routed = true};
  CHECK(SimulateFleet(busy, PrefixRuns::Of(busy.trace), fleet).imbalance < 1.2);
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
