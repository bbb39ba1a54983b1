#include "policy/costs.h"

#include <random>

#include "policy/routing.h"
#include "policy/write_budget.h"
#include "tests/support/checks.h"

namespace kvtier {
namespace {

using namespace std::chrono_literals;

double Prefill(const Costs& costs, SpaceId space, uint64_t start, uint64_t length) {
  return costs.Prefill(space).SecondsFor(Tokens(start), Tokens(length));
}

TEST_CASE("prefill cost is learned by position and length without the cost per call") {
  const PrefillCurve truth{50e-6, GENERATE(0.0, 1e-9, 2e-8)};
  Costs costs({});
  const SpaceId space = costs.OpenSpace({"model", Tokens(16)});
  std::mt19937 random(1);
  std::uniform_real_distribution noise(0.9, 1.1);
  for (int report = 0; report < 400; ++report) {
    const Tokens start(random() % 3 == 0 ? 0 : random() % 50000);
    const Tokens length(16 << random() % 10);
    costs.NotePrefill(space, start, length,
                      FromSeconds((0.03 + truth.SecondsFor(start, length)) * noise(random)));
  }
  for (const uint64_t start : {4000, 40000})
    CHECK(Prefill(costs, space, start, 4096) ==
          Approx(truth.SecondsFor(Tokens(start), Tokens(4096))).epsilon(0.12));
}

TEST_CASE("a namespace without reports costs the default and then what the others do") {
  Costs costs({.prefill_per_token = 100us});
  const SpaceId quiet = costs.OpenSpace({"quiet", Tokens(16)});
  const SpaceId slow = costs.OpenSpace({"slow", Tokens(16)});
  CHECK(Prefill(costs, quiet, 0, 1) == Approx(100e-6).epsilon(0.001));
  CHECK(Prefill(costs, quiet, 32768, 1) == Approx(200e-6).epsilon(0.001));
  costs.NotePrefill(slow, Tokens(0), Tokens(1000), 10s);
  CHECK(Prefill(costs, quiet, 0, 1000) == Approx(10).epsilon(0.02));
  costs.NotePrefill(quiet, Tokens(0), Tokens(1000), 1s);
  CHECK(Prefill(costs, quiet, 0, 1000) == Approx(1).epsilon(0.02));
  CHECK(Prefill(costs, slow, 0, 1000) == Approx(10).epsilon(0.02));
}

TEST_CASE("one stalled prefill barely moves the estimate and a lasting change does") {
  Costs costs({});
  const SpaceId space = costs.OpenSpace({"model", Tokens(16)});
  const auto report = [&](int count, Duration time) {
    while (count-- > 0) costs.NotePrefill(space, Tokens(0), Tokens(1000), time);
    return Prefill(costs, space, 0, 1000);
  };
  report(200, 100ms);
  CHECK(report(1, 1h) < 0.11);
  CHECK(report(600, 1s) == Approx(1).epsilon(0.05));
}

TEST_CASE("a tier's speed counts overlapping transfers once and a stall as it lasts") {
  const Work one{1, MiB(100)};
  TierSpeed speed(1e-12, false);
  Time now;
  for (int i = 0; i < 4; ++i) speed.Begin(one, now);
  for (int i = 0; i < 4; ++i) speed.End(one, now += 100ms);
  CHECK(speed.SecondsFor(one) == Approx(0.1));
  CHECK(speed.QueueSeconds(now + 1h) == 0);
  CHECK_FALSE(speed.WantsSample(now + 1s));
  CHECK(speed.WantsSample(now += 5min));

  speed.Begin(one, now);
  speed.expected = {2, MiB(200)};
  CHECK(speed.QueueSeconds(now) == Approx(0.3));
  CHECK(speed.QueueSeconds(now + 5s) == Approx(5.2));
  speed.End(one, now + 10ms);
  CHECK(speed.SecondsFor(one) == Approx(0.01).epsilon(0.01));
}

TEST_CASE("routing stops where restoring stops paying and says why") {
  // A position takes 0.1 s to compute, 0.005 s from RAM, and from the SSD as long as it has bytes.
  Costs costs({.prefill_per_token = 1ms});
  const SpaceId space = costs.OpenSpace({"model", Tokens(100)});
  const auto route = [&](Bytes on_ssd, double prefill_queue = 0) {
    std::vector<RouteOption> options = {{1}, {2}, {3}};
    for (RouteOption& option : options) {
      option.work[Tier::kRam] = {1, MiB(50)};
      option.work[Tier::kSsd] = {option.length - 1, on_ssd * (option.length - 1)};
    }
    return CheapestRoute(costs, Time(), space, 0, {0, prefill_queue}, options);
  };
  CHECK(route(MiB(50)).length == 3);
  costs.speeds[Tier::kRam].expected = {256, GiB(12)};
  CHECK(route(MiB(50)).length == 3);
  CHECK(route(MiB(500)).length == 1);
  CHECK(route(MiB(500)).declined.reason == Reason::kSlowerThanPrefill);
  costs.speeds[Tier::kSsd].expected = {1, GiB(1)};
  CHECK(route(MiB(50)).length == 1);
  CHECK(route(MiB(50)).declined.reason == Reason::kQueueTooLong);
  CHECK(*route(MiB(50)).declined.terms.queue_seconds == Approx(0.537).epsilon(0.01));
  CHECK(route(MiB(50), 0.5).length == 3);
}

TEST_CASE("a write budget raises the price as it drains and refills with time") {
  WriteBudget budget(GiB(400));
  CHECK(budget.Scarcity() == 0);
  budget.Spend(GiB(75));
  CHECK(budget.Scarcity() == Approx(1));
  CHECK(budget.Allows(GiB(25)));
  CHECK_FALSE(budget.Allows(GiB(26)));
  budget.Accrue(Seconds(100h));
  CHECK(budget.Allows(GiB(100)));
  CHECK_FALSE(budget.Allows(GiB(101)));
  CHECK(WriteBudget(Bytes(0)).Allows(GiB(1000)));
}

}  // namespace
}  // namespace kvtier
