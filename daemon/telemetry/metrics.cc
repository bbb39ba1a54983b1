#include "daemon/telemetry/metrics.h"

#include <fmt/format.h>

#include <cmath>

#include "daemon/telemetry/metric_list.h"

namespace kvtier::daemon {
namespace {

void AddRequests(const CacheCounters& counters, MetricList& list) {
  list.Counter("requests_total", "Acquire calls, once for each request id.", counters.requests);
  list.Counter("requested_tokens_total", "Tokens that those asked for.",
               counters.requested_tokens.count());
  list.Counter("restored_tokens_total", "Tokens that loads and views delivered.",
               counters.restored_tokens.count());
  list.Counter("suffix_prefill_tokens_total", "Requested tokens that were left to compute.",
               counters.suffix_tokens().count());
  list.Counter("logical_bytes_total", "Bytes that workers offered or were given.",
               counters.offered.count(), {{"op", "publish"}});
  list.Counter("logical_bytes_total", "", counters.delivered.count(), {{"op", "restore"}});
  list.Counter("maintenance_blocked_seconds_total",
               "Time that transfers waited for writes and commits to free RAM.",
               Seconds(counters.blocked));
}

void AddTenants(const Snapshot& snapshot, MetricList& list) {
  for (const auto& [names, series] : snapshot.series) {
    const Labels labels = {{"tenant", names.first}, {"model", names.second}};
    const auto with = [&](std::string_view name, std::string_view value) {
      return Labels{labels[0], labels[1], {name, value}};
    };
    const Traffic& traffic = series.traffic;
    list.Counter("tenant_requests_total", "Acquire calls, once for each request id.",
                 traffic.requests, labels);
    list.Counter("tenant_requested_tokens_total", "Tokens that those asked for.",
                 traffic.requested_tokens.count(), labels);
    list.Counter("tenant_hit_tokens_total", "Tokens that Acquire found.",
                 traffic.hit_tokens.count(), labels);
    list.Counter("tenant_saved_prefill_seconds_total",
                 "The estimated prefill of the restored tokens.", traffic.saved_seconds, labels);
    for (const Tier tier : snapshot.tiers)
      list.Gauge("tenant_used_bytes", "Room taken by stored segments.", series.used[tier].count(),
                 with("tier", Name(tier)));
    for (size_t index = 1; index < kMissReasonCount; ++index) {
      const auto reason = static_cast<MissReason>(index);
      list.Counter("tenant_misses_total",
                   "Requests that were not stored to their end, by the reason.",
                   traffic.misses[reason], with("reason", Name(reason)));
    }
  }
  for (const auto& [name, quota] : snapshot.quotas) {
    for (const auto& [tier, own] : {std::pair{Tier::kRam, quota.ram}, {Tier::kSsd, quota.ssd}}) {
      const Labels labels = {{"tenant", name.empty() ? kDefaultTenantLabel : name},
                             {"tier", Name(tier)}};
      list.Gauge("tenant_reserve_bytes", "What no other tenant can take from the tenant.",
                 own.reserve.count(), labels);
      if (own.limit)
        list.Gauge("tenant_limit_bytes", "The most that the tenant may use.", own.limit->count(),
                   labels);
    }
  }
}

void AddTier(const Snapshot& snapshot, Tier tier, MetricList& list) {
  const Labels labels = {{"tier", Name(tier)}};
  const TierCounters& counters = snapshot.cache.counters.tiers[tier];
  list.Gauge("tier_capacity_bytes", "Room for segments.", snapshot.cache.capacity[tier].count(),
             labels);
  list.Gauge("tier_used_bytes", "Room taken by segments, in whole pages.",
             snapshot.cache.used[tier].count(), labels);
  list.Gauge("tier_segments", "Segments held.", counters.segments, labels);
  list.Counter("hit_tokens_total", "Tokens that Acquire found.", counters.hit_tokens.count(),
               labels);
  list.Counter("allocated_bytes_total", "Room given to segments.", counters.allocated.count(),
               labels);
  for (const TallyName& name : kTallyNames) {
    if (!name.AppliesTo(tier)) continue;
    list.Counter("tier_events_total", "Lookups' results, and what became of segments.",
                 counters.tallies[name.tally],
                 {{"tier", Name(tier)}, {"event", name.event}, {"reason", name.reason}});
  }
}

void AddTransfers(const Meter::Totals& totals, Tier tier, TierOp op, MetricList& list) {
  list.Gauge("queue_depth", "Segments whose transfer is ordered and not finished.",
             totals.queued_segments[tier][op], {{"tier", Name(tier)}, {"op", Name(op)}});
  for (size_t index = 0; index < kCauseCount; ++index) {
    const auto cause = static_cast<Cause>(index);
    const Meter::Io& io = totals.io[tier][op][cause];
    const Labels labels = {{"tier", Name(tier)}, {"op", Name(op)}, {"cause", Name(cause)}};
    list.Latencies("tier_io_seconds", "One segment's transfer, queueing included.", io.latency,
                   labels);
    list.Counter("tier_io_device_seconds_total",
                 "Time that transfers spent at the SSD or on a GPU.", Seconds(io.device), labels);
    list.Counter("tier_io_host_seconds_total", "Time that transfers spent on a CPU.",
                 Seconds(io.host), labels);
    list.Counter("tier_io_bytes_total", "Bytes transferred.", io.bytes.count(), labels);
    list.Counter("tier_io_errors_total", "Segments whose transfer failed.", io.errors, labels);
  }
}

void AddSsd(const Snapshot& snapshot, const SsdActivity& ssd, MetricList& list) {
  for (const auto& [op, count] : {std::pair{"read", ssd.reads},
                                  {"write", ssd.writes},
                                  {"sync", ssd.syncs},
                                  {"allocate", ssd.allocations},
                                  {"commit", ssd.commits}}) {
    list.Counter("file_operations_total", "Calls on the data files, and commits of the index.",
                 count, {{"op", op}});
  }
  list.Counter("ssd_busy_seconds_total",
               "Time with a read or write of a data file in flight, as the mean of the stores.",
               Seconds(ssd.busy));
  list.Gauge("ssd_writes_failing", "1 while the latest write or commit has failed.",
             snapshot.cache.write_error().ok() ? 0 : 1);
  for (const SsdCondition state :
       {SsdCondition::kInService, SsdCondition::kReadOnly, SsdCondition::kOutOfService}) {
    list.Gauge("ssd_state", "1 for the state of the store that is worst off.",
               snapshot.cache.worst_store().condition == state ? 1 : 0, {{"state", Name(state)}});
    for (size_t id = 0; id < snapshot.directories.size(); ++id) {
      list.Gauge("ssd_store_state", "1 for each store's present state.",
                 snapshot.cache.stores[id].condition == state ? 1 : 0,
                 {{"directory", snapshot.directories[id]}, {"state", Name(state)}});
    }
  }
  const Bytes live_rows = snapshot.cache.SumOfStores(&StoreStatus::index_used) / kWorstFill;
  const Bytes index_slack = ssd.index_files - std::min(ssd.index_files, live_rows);
  list.Gauge("compaction_debt_bytes",
             "Disk space that is held but neither live nor free for segments.",
             (snapshot.cache.SumOfStores(&StoreStatus::erasing) + index_slack).count());
}

void AddRemote(const RemoteStatus& remote, const Meter::Totals& totals, MetricList& list) {
  list.Gauge("remote_in_use", "0 while the shared store is bypassed.",
             remote.bypassed.ok() ? 1 : 0);
  list.Gauge("remote_pending_uploads", "Prompts that wait, and segments that are being sent.",
             remote.pending_uploads);
  for (const TierOp op : kTierOps) {
    const Meter::Io& io = totals.remote[op];
    const Labels labels = {{"op", Name(op)}};
    list.Latencies("remote_io_seconds", "One segment's fetch or upload.", io.latency, labels);
    list.Counter("remote_io_bytes_total", "Bytes fetched and uploaded.", io.bytes.count(), labels);
    list.Counter("remote_io_errors_total", "Fetches and uploads that failed.", io.errors, labels);
  }
  for (size_t index = 0; index < kRemoteEventCount; ++index) {
    const auto event = static_cast<RemoteEvent>(index);
    list.Counter("remote_events_total",
                 "What became of lookups in the shared store, and of uploads.",
                 remote.events[event], {{"event", Name(event)}});
  }
}

void AddServing(const Meter::Serving& serving, const Criteria& criteria, MetricList& list) {
  list.Latencies("ttft_seconds", "Reported time to first token.", serving.ttft);
  list.Latencies("tpot_seconds", "Reported mean time per output token of a request.", serving.tpot);
  list.Latencies("decode_event_seconds", "Reported time of one decode step.",
                 serving.decode_events);
  list.Counter("prefill_seconds_total", "Reported time in prefill.", Seconds(serving.prefill_time));
  list.Counter("prefill_tokens_total", "Reported tokens of that prefill.",
               serving.prefill_tokens.count());
  list.Counter("output_tokens_total", "Reported output tokens; its rate is the throughput.",
               serving.output_tokens.count());
  list.Counter("good_output_tokens_total",
               "Those of requests within the limits; its rate is the goodput.",
               serving.good_output_tokens.count());
  list.Counter("good_requests_total", "Reported requests within the limits.",
               serving.good_requests);
  list.Gauge("goodput_limit_seconds", "The limits for a good request.", Seconds(criteria.good_ttft),
             {{"of", "ttft"}});
  list.Gauge("goodput_limit_seconds", "", Seconds(criteria.good_tpot), {{"of", "tpot"}});
}

void AddState(const Snapshot& snapshot, MetricList& list) {
  const CacheStatus& cache = snapshot.cache;
  list.Gauge("unique_bytes", "Stored segments, each counted once whatever holds it.",
             cache.unique.count());
  list.Counter("copied_bytes_total", "Bytes that the daemon copied between memories.",
               snapshot.totals.copied.count());
  list.Gauge("transient_bytes", "RAM that is being filled by a publish or a read.",
             cache.counters.transient.count());
  list.Gauge("transient_peak_bytes", "The most of that since start-up.",
             cache.counters.transient_peak.count());
  list.Gauge("read_ahead_bytes", "Reads ahead in flight.", snapshot.totals.reading_ahead.count());
  list.Gauge("write_behind_bytes", "Segments in RAM that wait for their write.",
             cache.unwritten.count());
  list.Gauge("pinned_bytes", "Segments that an operator has pinned.", cache.pinned.count());
  list.Gauge("remembered_keys", "Keys whose last use the policy remembers.", cache.remembered);
  list.Counter("revoked_claims_total",
               "Idle leases and holds that were ended because another worker needed RAM.",
               cache.counters.revoked_claims);
  list.Gauge("workers", "Attached workers.", snapshot.workers);
  list.Gauge("regions", "Registered regions.", snapshot.regions);
  list.Gauge("namespaces", "Namespaces that are open or stored.", cache.namespaces);
  list.Gauge("leases", "Live leases.", cache.leases);
  list.Gauge("holds", "Publishes in progress.", cache.holds);
  list.Gauge("loads", "Running loads and open views.", cache.loads);
  list.Counter("cpu_seconds_total", "The daemon's CPU time.", Seconds(snapshot.cpu));
  list.Gauge("reload_failed", "1 if the latest reload changed nothing because of an error.",
             snapshot.reload.failure.empty() ? 0 : 1);
  list.Gauge("settings_awaiting_restart", "Reloaded settings that only a restart can apply.",
             snapshot.reload.need_restart.size());
  list.Latencies("lock_wait_seconds", "Time that one step waited for the cache's lock.",
                 snapshot.lock.waited);
  list.Latencies("lock_hold_seconds", "Time that one step held the cache's lock.",
                 snapshot.lock.held);
  for (const GpuSnapshot::Device& device : snapshot.gpus.devices) {
    if (device.utilization)
      list.Gauge("gpu_utilization_ratio", "Share of the time in which any process ran a kernel.",
                 *device.utilization, {{"device", device.uuid}});
  }
}

void AddSizing(const Sizing& sizing, MetricList& list) {
  for (size_t index = 0; index < Sizing::kScales.size(); ++index) {
    const SizeEstimate estimate = sizing.estimates.empty()
                                      ? SizeEstimate{.hit_rate = NAN, .ram_hit_rate = NAN}
                                      : sizing.estimates[index];
    const std::string scale = fmt::format("{:g}", Sizing::kScales[index]);
    list.Gauge("estimated_hit_ratio", "Hit rate of recent requests with both tiers scaled.",
               estimate.hit_rate, {{"scale", scale}, {"from", "any"}});
    list.Gauge("estimated_hit_ratio", "", estimate.ram_hit_rate,
               {{"scale", scale}, {"from", "ram"}});
  }
}

void AddCheck(const std::vector<Finding>& findings, MetricList& list) {
  for (const Finding& finding : findings) {
    list.Gauge("check_samples", "Samples in the check's window.", finding.samples,
               {{"criterion", finding.criterion}});
    for (const Verdict verdict : {Verdict::kPass, Verdict::kNoData, Verdict::kFail}) {
      list.Gauge("check_verdict", "1 for each criterion's present verdict.",
                 finding.verdict == verdict ? 1 : 0,
                 {{"criterion", finding.criterion}, {"verdict", Name(verdict)}});
    }
  }
}

}  // namespace

std::vector<prometheus::MetricFamily> MetricsOf(const Snapshot& snapshot) {
  MetricList list;
  AddRequests(snapshot.cache.counters, list);
  for (size_t index = 0; index < kPhaseCount; ++index) {
    const auto phase = static_cast<Phase>(index);
    list.Latencies("phase_seconds", "Time in one phase, of a segment, a lookup or a commit.",
                   snapshot.totals.phases[phase], {{"phase", Name(phase)}});
  }
  for (const Tier tier : snapshot.tiers) {
    AddTier(snapshot, tier, list);
    for (const TierOp op : kTierOps) AddTransfers(snapshot.totals, tier, op, list);
  }
  if (snapshot.ssd) AddSsd(snapshot, *snapshot.ssd, list);
  if (snapshot.remote) AddRemote(*snapshot.remote, snapshot.totals, list);
  AddServing(snapshot.totals.serving, snapshot.criteria, list);
  AddState(snapshot, list);
  AddTenants(snapshot, list);
  AddSizing(snapshot.sizing, list);
  AddCheck(snapshot.findings, list);
  return std::move(list).Take();
}

}  // namespace kvtier::daemon
