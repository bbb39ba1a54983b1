#include "daemon/telemetry/meter.h"

#include <algorithm>
#include <numeric>

namespace kvtier::daemon {

uint64_t Histogram::CountOver(double bound) const {
  const auto first = std::ranges::upper_bound(kLatencyBounds, bound) - kLatencyBounds.begin();
  return std::accumulate(buckets.begin() + first, buckets.end(), uint64_t{0});
}

void Histogram::Add(Duration time, uint64_t samples) {
  const double seconds = Seconds(time);
  buckets[std::lower_bound(kLatencyBounds.begin(), kLatencyBounds.end(), seconds) -
          kLatencyBounds.begin()] += samples;
  count += samples;
  sum += seconds * static_cast<double>(samples);
}

Bytes Meter::Totals::BytesOf(Tier tier, TierOp op) const {
  Bytes total;
  for (size_t cause = 0; cause < kCauseCount; ++cause)
    total += io[tier][op][static_cast<Cause>(cause)].bytes;
  return total;
}

Meter::Sums& Meter::Sums::operator+=(const Sums& other) {
  for (const Tier tier : kTiers) {
    for (const TierOp op : kTierOps) latencies[tier][op] += other.latencies[tier][op];
  }
  for (const TierOp op : kTierOps) remote[op] += other.remote[op];
  lookups += other.lookups;
  return *this;
}

Meter::Ticket Meter::Begin(Movements movements) {
  const Lock lock(mutex_);
  const Ticket ticket{++tickets_};
  running_[ticket] = std::move(movements);
  return ticket;
}

void Meter::End(Ticket ticket, const Completion& completion, Time now) {
  const Lock lock(mutex_);
  const auto ended = running_.extract(ticket);
  if (completion.abandoned) return;
  uint64_t segments = 0;
  for (const Movement& movement : ended.mapped()) segments += movement.segments;
  for (const Movement& movement : ended.mapped()) {
    const double share = static_cast<double>(movement.segments) / static_cast<double>(segments);
    if (movement.from) RecordSide(*movement.from, TierOp::kRead, movement, completion, share, now);
    if (movement.to) RecordSide(*movement.to, TierOp::kWrite, movement, completion, share, now);
    if (completion.copied && completion.succeeded) totals_.copied += movement.bytes;
  }
  // The segments of a batch each wait for all of its queueing, and share its work.
  for (size_t index = 0; index < kPhaseCount; ++index) {
    const auto phase = static_cast<Phase>(index);
    if (const auto time = completion.phases[phase])
      totals_.phases[phase].Add(
          phase == Phase::kQueue ? *time : *time / static_cast<int64_t>(segments), segments);
  }
}

void Meter::RecordSide(Tier tier, TierOp op, const Movement& movement, const Completion& completion,
                       double share, Time now) {
  const bool beside_ssd =
      tier == Tier::kRam && (movement.from == Tier::kSsd || movement.to == Tier::kSsd);
  if (beside_ssd && !completion.ram_latency) return;  // It failed before RAM had a part in it.
  const Duration latency = beside_ssd ? *completion.ram_latency : now - movement.since;
  Io& io = totals_.io[tier][op][movement.cause];
  LatencySketch& recent = recent_.At(now).latencies[tier][op];
  io.latency.Add(latency, movement.segments);
  io.host += std::chrono::duration_cast<Duration>(completion.host * share);
  if (!beside_ssd) io.device += std::chrono::duration_cast<Duration>(completion.device * share);
  if (completion.succeeded || beside_ssd) {
    io.bytes += tier == Tier::kSsd ? completion.on_ssd.value_or(movement.bytes) : movement.bytes;
    recent.Add(latency, movement.segments);
  } else {
    io.errors += movement.segments;
    recent.AddFailures(movement.segments);
  }
}

void Meter::RecordRemote(TierOp op, std::optional<Duration> latency, Bytes bytes) {
  const Lock lock(mutex_);
  Io& io = totals_.remote[op];
  LatencySketch& recent = recent_.At(Clock::now()).remote[op];
  if (latency) {
    io.latency.Add(*latency);
    io.bytes += bytes;
    recent.Add(*latency);
  } else {
    ++io.errors;
    recent.AddFailures(1);
  }
}

void Meter::RecordPhase(Phase phase, Duration time) {
  const Lock lock(mutex_);
  totals_.phases[phase].Add(time);
}

void Meter::RecordCounters(const CacheCounters& counters, Time now) {
  const LookupTotals latest{counters.requests, counters.requested_tokens, counters.hit_tokens(),
                            counters.lost_tokens};
  const Lock lock(mutex_);
  // A write that the SSD was too slow even to start has failed.
  const uint64_t dropped = counters.tiers[Tier::kSsd].tallies[Tally::kRefusedRamNeeded];
  if (dropped > dropped_writes_seen_)
    recent_.At(now).latencies[Tier::kSsd][TierOp::kWrite].AddFailures(
        dropped - std::exchange(dropped_writes_seen_, dropped));
  const LookupTotals seen = std::exchange(lookups_seen_, latest);
  recent_.At(now).lookups += {latest.requests - seen.requests, latest.requested - seen.requested,
                              latest.found - seen.found, latest.lost - seen.lost};
}

void Meter::RecordReport(const RequestReport& report) {
  const Lock lock(mutex_);
  Serving& serving = totals_.serving;
  if (report.export_time) totals_.phases[Phase::kExport].Add(*report.export_time);
  if (report.import_time) totals_.phases[Phase::kImport].Add(*report.import_time);
  if (report.ttft) serving.ttft.Add(*report.ttft);
  if (report.tpot) serving.tpot.Add(*report.tpot);
  for (const Duration event : report.decode_events) serving.decode_events.Add(event);
  serving.prefill_time += report.prefill_time.value_or(Duration());
  serving.prefill_tokens += report.prefill_tokens;
  serving.output_tokens += report.output_tokens;

  // A request with one token has no TPOT. For a longer one, a missing figure is not a good one.
  const bool good_pace =
      report.tpot ? *report.tpot <= criteria_.good_tpot : report.output_tokens <= Tokens(1);
  if (!report.ttft || *report.ttft > criteria_.good_ttft || !good_pace) return;
  ++serving.good_requests;
  serving.good_output_tokens += report.output_tokens;
}

Criteria Meter::criteria() const {
  const Lock lock(mutex_);
  return criteria_;
}

void Meter::SetLimits(Criteria criteria) {
  const Lock lock(mutex_);
  criteria.window = criteria_.window;
  criteria.has_remote = criteria_.has_remote;
  criteria_ = criteria;
}

Meter::Totals Meter::Read() const {
  const Lock lock(mutex_);
  Totals totals = totals_;
  for (const auto& [ticket, movements] : running_) {
    for (const Movement& movement : movements) {
      if (movement.from) totals.queued_segments[*movement.from][TierOp::kRead] += movement.segments;
      if (movement.to) totals.queued_segments[*movement.to][TierOp::kWrite] += movement.segments;
      if (movement.cause == Cause::kReadAhead) totals.reading_ahead += movement.bytes;
    }
  }
  return totals;
}

Meter::Window Meter::ReadWindow(Time now) const {
  const Lock lock(mutex_);
  Sums sums = recent_.Total(now);
  Window window{std::move(sums.latencies), {}, sums.lookups, std::move(sums.remote)};
  for (const auto& [ticket, movements] : running_)
    window.running.insert(window.running.end(), movements.begin(), movements.end());
  return window;
}

}  // namespace kvtier::daemon
