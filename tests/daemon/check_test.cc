// The check's arithmetic, on a meter with a made-up clock.
#include "daemon/telemetry/check.h"

#include <algorithm>
#include <random>

#include "tests/support/checks.h"

namespace kvtier::daemon {
namespace {

using namespace std::chrono_literals;

constexpr Criteria kCriteria{100s, 500ms, 200ms, 150ms, 150ms, 0.3, 2s, 100ms};

struct CheckRig {
  void WriteToSsd(uint64_t segments, Duration latency, bool succeeded = true) {
    meter.Record({Tier::kRam, Tier::kSsd, Cause::kDemotion, segments, KiB(4), now - latency},
                 {.succeeded = succeeded, .ram_latency = 1ms}, now);
  }

  Finding Judged(const std::string& criterion) const {
    const std::vector<Finding> findings =
        Judge(meter.ReadWindow(now), {Tier::kRam, Tier::kSsd}, kCriteria, now);
    const auto found = std::find_if(findings.begin(), findings.end(), [&](const Finding& finding) {
      return finding.criterion == criterion;
    });
    REQUIRE(found != findings.end());
    return *found;
  }

  Meter meter{kCriteria};
  Time now = Time() + 1h;
};

TEST_CASE("quantiles are within 2% of the exact ones at every scale") {
  std::mt19937 random(GENERATE(1, 2, 3));
  std::lognormal_distribution<double> nanoseconds(GENERATE(8.0, 14.0, 21.0), 1.5);
  std::vector<Duration> exact(GENERATE(20, 5000));
  std::array<LatencySketch, 2> halves;
  for (Duration& sample : exact)
    halves[random() % 2].Add(sample = Duration(static_cast<int64_t>(nanoseconds(random)) + 1));
  halves[0] += halves[1];
  std::sort(exact.begin(), exact.end());
  for (const size_t percent : {5, 50, 95, 100}) {
    CHECK(halves[0].QuantileSeconds(percent / 100.0) ==
          Approx(Seconds(exact[exact.size() * percent / 100 - 1])).epsilon(0.02));
  }
}

TEST_CASE("every criterion of a configured tier is listed even without a sample") {
  const auto listed = [](const std::vector<Tier>& tiers) {
    const std::vector<Finding> findings = Judge({}, tiers, kCriteria, Time());
    CHECK(Overall(findings) == Verdict::kNoData);
    std::string names;
    for (const Finding& finding : findings) names += finding.criterion + " ";
    return names;
  };
  CHECK(listed({Tier::kRam}) == "ram_p95 hit_rate ");
  CHECK(listed({Tier::kGpu, Tier::kRam, Tier::kSsd}) ==
        "ssd_write_p95 ssd_read_p95 ram_p95 gpu_p95 hit_rate ");
  CHECK(Overall({{.verdict = Verdict::kPass}, {.verdict = Verdict::kNoData}}) == Verdict::kNoData);
  CHECK(Overall({{.verdict = Verdict::kFail}, {.verdict = Verdict::kNoData}}) == Verdict::kFail);
  CHECK(Overall({}) == Verdict::kNoData);
}

TEST_CASE_METHOD(CheckRig, "a verdict needs 20 samples within the window") {
  WriteToSsd(19, 1ms);
  CHECK(Judged("ssd_write_p95").verdict == Verdict::kNoData);
  CHECK(Judged("ssd_write_p95").samples == 19);
  now += 90s;
  WriteToSsd(1, 1ms);
  CHECK(Judged("ssd_write_p95").verdict == Verdict::kPass);
  now += 10s;
  CHECK(Judged("ssd_write_p95").samples == 1);
  now += 24h;
  CHECK(Judged("ssd_write_p95").samples == 0);
}

TEST_CASE_METHOD(CheckRig, "slow and failed and hung writes all fail the SSD and not RAM") {
  WriteToSsd(95, 1ms);
  WriteToSsd(5, 600ms);
  REQUIRE(Judged("ssd_write_p95").verdict == Verdict::kPass);
  SECTION("slow") { WriteToSsd(1, 600ms); }
  SECTION("failed") { WriteToSsd(1, 1ms, /*succeeded=*/false); }
  SECTION("dropped before it could start") {
    CacheCounters counters;
    counters.Count(Tier::kSsd, Tally::kRefusedRamNeeded);
    meter.RecordCounters(counters, now);
  }
  SECTION("hung") {
    meter.Begin({{Tier::kRam, Tier::kSsd, Cause::kWriteBehind, 10, KiB(4), now}});
    CHECK(Judged("ssd_write_p95").samples == 100);
    now += 1s;
  }
  CHECK(Judged("ssd_write_p95").verdict == Verdict::kFail);
  CHECK(Judged("ram_p95").verdict == Verdict::kPass);
}

TEST_CASE_METHOD(CheckRig,
                 "the hit rate must exceed its limit and leaves out hits that were not delivered") {
  CacheCounters counters{.requests = 20, .requested_tokens = Tokens(100)};
  counters.tiers[Tier::kSsd].hit_tokens = Tokens(31);
  meter.RecordCounters(counters, now);
  CHECK(Judged("hit_rate").verdict == Verdict::kPass);
  counters.lost_tokens = Tokens(1);
  meter.RecordCounters(counters, now);
  CHECK(Judged("hit_rate").verdict == Verdict::kFail);
  CHECK(Judged("hit_rate").samples == 20);
}

}  // namespace
}  // namespace kvtier::daemon
