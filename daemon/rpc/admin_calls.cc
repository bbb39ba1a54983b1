#include "daemon/rpc/admin_calls.h"

#include "base/errors.h"
#include "storage/ssd/ssd_store.h"

namespace kvtier::daemon {
namespace {

void DescribeTier(const Snapshot& snapshot, Tier tier, v1::TierStatus& out) {
  const TierCounters& counters = snapshot.cache.counters.tiers[tier];
  out.set_name(std::string(Name(tier)));
  out.set_capacity_bytes(snapshot.cache.capacity[tier].count());
  out.set_used_bytes(snapshot.cache.used[tier].count());
  out.set_segments(counters.segments);
  out.set_hit_tokens(counters.hit_tokens.count());
  out.set_evictions(counters.evictions);
  out.set_read_bytes(snapshot.totals.BytesOf(tier, TierOp::kRead).count());
  out.set_written_bytes(snapshot.totals.BytesOf(tier, TierOp::kWrite).count());
}

void DescribeDevice(const GpuSnapshot::Device& device, v1::DeviceStatus& out) {
  out.set_uuid(device.uuid);
  out.set_name(device.name);
  out.set_holds_pool(device.holds_pool);
  out.set_largest_piece_for_kernel_bytes(device.largest_piece_for_kernel.count());
  out.set_error(std::string(Message(device.latest_copy)));
}

void DescribeSsd(const CacheStatus& cache, const SsdConfig& config, const SsdStore::Mode& mode,
                 v1::SsdStatus& out) {
  out.set_budget_bytes(config.budget.count());
  for (const std::string& directory : config.directories) out.add_directories(directory);
  out.set_io_uring(mode.io_uring);
  out.set_direct_io(mode.direct_io);
  out.set_fallback_reason(mode.fallback_reason);
  out.set_write_error(std::string(Message(cache.write_error)));
  out.set_unwritten_bytes(cache.unwritten.count());
  out.set_damaged_segments(cache.counters.damaged_segments);
}

}  // namespace

absl::Status ServeStatus(const Driver& driver, const DaemonFacts& facts, v1::StatusReply& reply) {
  const Snapshot snapshot = driver.TakeSnapshot();
  const CacheStatus& cache = snapshot.cache;
  reply.set_version(KVTIER_VERSION);
  reply.set_policy(facts.config.policy);
  reply.set_uptime_seconds(Seconds(Clock::now() - facts.started));
  for (const Tier tier : snapshot.tiers) DescribeTier(snapshot, tier, *reply.add_tiers());
  if (driver.ssd() != nullptr)
    DescribeSsd(cache, facts.config.ssd, driver.ssd()->mode(), *reply.mutable_ssd());
  reply.set_arena_touched_bytes(driver.arena().touched().count());
  reply.set_arena_pinned_bytes(snapshot.gpus.pinned.count());
  for (const GpuSnapshot::Device& device : snapshot.gpus.devices)
    DescribeDevice(device, *reply.add_devices());
  reply.set_workers(snapshot.workers);
  reply.set_regions(snapshot.regions);
  reply.set_namespaces(cache.namespaces);
  reply.set_leases(cache.leases);
  reply.set_holds(cache.holds);
  reply.set_loads(cache.loads);
  reply.set_requests(cache.counters.requests);
  reply.set_requested_tokens(cache.counters.requested_tokens.count());
  reply.set_metrics_address(facts.metrics_address);
  return absl::OkStatus();
}

absl::Status ServeFlush(const Call& call, v1::FlushReply& reply) {
  KVTIER_RETURN_IF_ERROR(call.driver.Flush(call.is_cancelled));
  const CacheStatus cache = call.driver.TakeSnapshot().cache;
  reply.set_ssd_segments(cache.counters.tiers[Tier::kSsd].segments);
  reply.set_ssd_bytes(cache.used[Tier::kSsd].count());
  return absl::OkStatus();
}

}  // namespace kvtier::daemon
