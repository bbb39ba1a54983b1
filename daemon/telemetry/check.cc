#include "daemon/telemetry/check.h"

#include <algorithm>

namespace kvtier::daemon {
namespace {

struct LatencyCriterion {
  const char* name;
  Tier tier;
  std::optional<TierOp> only;
  Duration Criteria::*limit;
};

constexpr std::array kLatencyCriteria = {
    LatencyCriterion{"ssd_write_p95", Tier::kSsd, TierOp::kWrite, &Criteria::ssd_write_p95},
    LatencyCriterion{"ssd_read_p95", Tier::kSsd, TierOp::kRead, &Criteria::ssd_read_p95},
    LatencyCriterion{"ram_p95", Tier::kRam, std::nullopt, &Criteria::ram_p95},
    LatencyCriterion{"gpu_p95", Tier::kGpu, std::nullopt, &Criteria::gpu_p95}};

Finding JudgeP95(const char* criterion, const LatencySketch& latencies, Duration limit) {
  Finding finding{.criterion = criterion, .samples = latencies.samples(), .limit = Seconds(limit)};
  if (finding.samples < kLeastSamples) return finding;
  finding.value = latencies.QuantileSeconds(0.95);
  finding.verdict = *finding.value < finding.limit ? Verdict::kPass : Verdict::kFail;
  return finding;
}

Finding JudgeLatency(const LatencyCriterion& criterion, const Meter::Window& window, Duration limit,
                     Time now) {
  LatencySketch latencies;
  for (const TierOp op : kTierOps) {
    if (criterion.only.value_or(op) != op) continue;
    latencies += window.finished[criterion.tier][op];
    // A transfer that is already too slow counts before it ends, since on a hung disk it never
    // will.
    for (const Movement& running : window.running) {
      const bool waits_for_ssd = running.from == Tier::kSsd || running.to == Tier::kSsd;
      const bool concerned = (op == TierOp::kRead ? running.from : running.to) == criterion.tier &&
                             waits_for_ssd == (criterion.tier == Tier::kSsd);
      if (concerned && now - running.since >= limit)
        latencies.Add(now - running.since, running.segments);
    }
  }
  return JudgeP95(criterion.name, latencies, limit);
}

Finding JudgeHitRate(const LookupTotals& lookups, double limit) {
  Finding finding{
      .criterion = "hit_rate", .samples = lookups.requests, .limit = limit, .is_latency = false};
  if (finding.samples < kLeastSamples || lookups.requested == Tokens(0)) return finding;
  const Tokens served = lookups.found - std::min(lookups.lost, lookups.found);
  finding.value =
      static_cast<double>(served.count()) / static_cast<double>(lookups.requested.count());
  finding.verdict = *finding.value > limit ? Verdict::kPass : Verdict::kFail;
  return finding;
}

}  // namespace

std::vector<Finding> Judge(const Meter::Window& window, const std::vector<Tier>& tiers,
                           const Criteria& criteria, Time now) {
  std::vector<Finding> findings;
  for (const LatencyCriterion& criterion : kLatencyCriteria) {
    if (std::count(tiers.begin(), tiers.end(), criterion.tier) > 0)
      findings.push_back(JudgeLatency(criterion, window, criteria.*criterion.limit, now));
  }
  if (criteria.has_remote) {
    findings.push_back(
        JudgeP95("remote_write_p95", window.remote[TierOp::kWrite], criteria.remote_write_p95));
    findings.push_back(
        JudgeP95("remote_read_p95", window.remote[TierOp::kRead], criteria.remote_read_p95));
  }
  findings.push_back(JudgeHitRate(window.lookups, criteria.hit_rate));
  return findings;
}

Verdict Overall(const std::vector<Finding>& findings) {
  Verdict worst = findings.empty() ? Verdict::kNoData : Verdict::kPass;
  for (const Finding& finding : findings) worst = std::max(worst, finding.verdict);
  return worst;
}

}  // namespace kvtier::daemon
