#include "daemon/telemetry/metrics.h"

#include "daemon/telemetry/metric_list.h"

namespace kvtier::daemon {
namespace {

void AddTiers(const Snapshot& snapshot, MetricList& list) {
  for (const Tier tier : snapshot.tiers) {
    const Labels labels = {{"tier", Name(tier)}};
    const TierCounters& counters = snapshot.cache.counters.tiers[tier];
    list.Gauge("tier_capacity_bytes", "Room for segments.", snapshot.cache.capacity[tier].count(),
               labels);
    list.Gauge("tier_used_bytes", "Room taken by segments, in whole pages.",
               snapshot.cache.used[tier].count(), labels);
    list.Gauge("tier_segments", "Segments held.", counters.segments, labels);
    list.Counter("hit_tokens_total", "Tokens that Acquire found.", counters.hit_tokens.count(),
                 labels);
    list.Counter("evictions_total", "Segments that left to make room.", counters.evictions, labels);
  }
}

void AddTransfers(const Snapshot& snapshot, MetricList& list) {
  for (const Tier tier : snapshot.tiers) {
    for (const TierOp op : kTierOps) {
      for (size_t index = 0; index < kCauseCount; ++index) {
        const auto cause = static_cast<Cause>(index);
        const Meter::Io& io = snapshot.totals.io[tier][op][cause];
        const Labels labels = {{"tier", Name(tier)}, {"op", Name(op)}, {"cause", Name(cause)}};
        list.Latencies("tier_io_seconds", "One segment's transfer, queueing included.", io.latency,
                       labels);
        list.Counter("tier_io_bytes_total", "Bytes transferred.", io.bytes.count(), labels);
        list.Counter("tier_io_errors_total", "Segments whose transfer failed.", io.errors, labels);
      }
    }
  }
}

}  // namespace

std::vector<prometheus::MetricFamily> MetricsOf(const Snapshot& snapshot) {
  const CacheStatus& cache = snapshot.cache;
  MetricList list;
  list.Counter("requests_total", "Acquire calls, once for each request id.",
               cache.counters.requests);
  list.Counter("requested_tokens_total", "Tokens that those asked for.",
               cache.counters.requested_tokens.count());
  list.Counter("damaged_segments_total", "Segments dropped because they could not be read back.",
               cache.counters.damaged_segments);
  list.Gauge("write_behind_bytes", "Segments in RAM that wait for their write.",
             cache.unwritten.count());
  list.Gauge("workers", "Attached workers.", snapshot.workers);
  list.Gauge("regions", "Registered regions.", snapshot.regions);
  list.Gauge("namespaces", "Namespaces that are open or stored.", cache.namespaces);
  list.Gauge("leases", "Live leases.", cache.leases);
  list.Gauge("holds", "Publishes in progress.", cache.holds);
  list.Gauge("loads", "Running loads and open views.", cache.loads);
  AddTiers(snapshot, list);
  AddTransfers(snapshot, list);
  return std::move(list).Take();
}

}  // namespace kvtier::daemon
