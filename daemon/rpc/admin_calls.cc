#include "daemon/rpc/admin_calls.h"

#include "base/errors.h"
#include "daemon/transfer/ssd_shares.h"
#include "daemon/transfer/store_runner.h"
#include "policy/sizing/advice.h"

namespace kvtier::daemon {
namespace {

void DescribeTier(const Snapshot& snapshot, Tier tier, v1::TierStatus& out) {
  const TierCounters& counters = snapshot.cache.counters.tiers[tier];
  out.set_name(std::string(Name(tier)));
  out.set_capacity_bytes(snapshot.cache.capacity[tier].count());
  out.set_used_bytes(snapshot.cache.used[tier].count());
  out.set_segments(counters.segments);
  out.set_hit_tokens(counters.hit_tokens.count());
  out.set_evictions(counters.displaced());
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

void DescribeStore(const StoreStatus& store, const SsdStore& files, v1::StoreStatus& out) {
  out.set_directory(files.directory());
  out.set_state(std::string(Name(store.condition)));
  out.set_state_reason(std::string(Message(store.reason)));
  out.set_share_bytes(files.budget().total.count());
  out.set_used_bytes(store.used.count());
  out.set_segments(store.segments);
}

void DescribeSsd(const Snapshot& snapshot, const Driver& driver, v1::SsdStatus& out) {
  const CacheStatus& cache = snapshot.cache;
  out.set_index_written_bytes(
      snapshot.totals.io[Tier::kSsd][TierOp::kWrite][Cause::kMaintenance].bytes.count());
  out.set_budget_bytes(driver.shares()->total().count());
  out.set_min_free_bytes(driver.shares()->min_free().count());
  out.set_state(std::string(Name(cache.worst_store().condition)));
  out.set_state_reason(std::string(Message(cache.worst_store().reason)));
  out.set_io_uring(true);
  out.set_direct_io(true);
  for (const auto& store : driver.stores()) {
    const SsdStore::Mode mode = store->files().mode();
    out.add_directories(store->files().directory());
    out.set_io_uring(out.io_uring() && mode.io_uring);
    out.set_direct_io(out.direct_io() && mode.direct_io);
    if (out.fallback_reason().empty()) out.set_fallback_reason(mode.fallback_reason);
    DescribeStore(cache.stores[store->id()], store->files(), *out.add_stores());
  }
  out.set_write_error(std::string(Message(cache.write_error())));
  out.set_unwritten_bytes(cache.unwritten.count());
  out.set_damaged_segments(cache.counters.tiers[Tier::kSsd].tallies[Tally::kEvictedDamaged]);
}

void DescribeRemote(const RemoteStatus& remote, const Meter::Totals& totals,
                    v1::RemoteStatus& out) {
  out.set_address(remote.address);
  out.set_bypass_reason(OneLine(Message(remote.bypassed)));
  out.set_upload_error(OneLine(Message(remote.uploads)));
  out.set_latency_seconds(Seconds(remote.latency));
  if (remote.bytes_per_second) out.set_bytes_per_second(*remote.bytes_per_second);
  out.set_reads(totals.remote[TierOp::kRead].latency.count);
  out.set_read_bytes(totals.remote[TierOp::kRead].bytes.count());
  out.set_writes(totals.remote[TierOp::kWrite].latency.count);
  out.set_written_bytes(totals.remote[TierOp::kWrite].bytes.count());
  out.set_running_fetches(remote.running_fetches);
  out.set_pending_uploads(remote.pending_uploads);
  for (size_t index = 0; index < kRemoteEventCount; ++index) {
    const auto event = static_cast<RemoteEvent>(index);
    v1::RemoteEvent& added = *out.add_events();
    added.set_name(std::string(Name(event)));
    added.set_count(remote.events[event]);
  }
}

void DescribeSizing(const Sizing& sizing, v1::SizingStatus& out) {
  out.set_recent_requests(sizing.requests);
  for (const SizeEstimate& estimate : sizing.estimates) {
    v1::SizeEstimate& added = *out.add_estimates();
    added.set_scale(estimate.scale);
    added.set_ram_bytes(estimate.sizes.ram.count());
    added.set_ssd_bytes(estimate.sizes.ssd.count());
    added.set_hit_rate(estimate.hit_rate);
    added.set_ram_hit_rate(estimate.ram_hit_rate);
  }
  out.set_advice(AdviceFor(sizing));
}

}  // namespace

absl::Status ServeStatus(Driver& driver, const DaemonFacts& facts, v1::StatusReply& reply) {
  const Snapshot snapshot = driver.TakeSnapshot();
  const CacheStatus& cache = snapshot.cache;
  reply.set_version(KVTIER_VERSION);
  reply.set_policy(std::string(Name(facts.config.policy.kind)));
  reply.set_reproducible(facts.config.policy.fixed_costs);
  reply.set_remembered_keys(cache.remembered);
  reply.mutable_lock()->set_holds(snapshot.lock.held.count);
  reply.mutable_lock()->set_long_holds(snapshot.lock.held.CountOver(kLongHoldSeconds));
  reply.mutable_lock()->set_held_seconds(snapshot.lock.held.sum);
  reply.mutable_lock()->set_waited_seconds(snapshot.lock.waited.sum);
  reply.set_uptime_seconds(Seconds(Clock::now() - facts.started));
  for (const Tier tier : snapshot.tiers) DescribeTier(snapshot, tier, *reply.add_tiers());
  if (snapshot.ssd) DescribeSsd(snapshot, driver, *reply.mutable_ssd());
  if (facts.remote != nullptr)
    DescribeRemote(facts.remote->Status(), driver.meter().Read(), *reply.mutable_remote());
  DescribeSizing(snapshot.sizing, *reply.mutable_sizing());
  reply.set_arena_touched_bytes(driver.arena().touched().count());
  reply.set_arena_pinned_bytes(snapshot.gpus.pinned.count());
  for (const GpuSnapshot::Device& device : snapshot.gpus.devices)
    DescribeDevice(device, *reply.add_devices());
  for (const GpuSnapshot::Path& path : snapshot.gpus.paths) {
    v1::GpuPath& added = *reply.add_gpu_paths();
    added.set_worker(path.worker);
    added.set_device(path.device);
    added.set_path(path.name);
    added.set_reason(path.reason);
  }
  reply.set_pinned_bytes(cache.pinned.count());
  driver.Run([&](Cache& core) {
    for (const std::string& model : core.Models()) reply.add_models(model);
  });
  reply.set_workers(snapshot.workers);
  reply.set_regions(snapshot.regions);
  reply.set_tenants(cache.tenants);
  Describe(cache.counters.misses, *reply.mutable_misses());
  reply.set_namespaces(cache.namespaces);
  reply.set_leases(cache.leases);
  reply.set_holds(cache.holds);
  reply.set_loads(cache.loads);
  reply.set_requests(cache.counters.requests);
  reply.set_requested_tokens(cache.counters.requested_tokens.count());
  reply.set_metrics_address(facts.metrics_address);
  reply.set_restored_tokens(cache.counters.restored_tokens.count());
  reply.set_suffix_prefill_tokens(cache.counters.suffix_tokens().count());
  reply.set_cpu_seconds(Seconds(snapshot.cpu));
  for (size_t index = 0; index < kPhaseCount; ++index) {
    const auto phase = static_cast<Phase>(index);
    if (snapshot.totals.phases[phase].count == 0) continue;
    v1::PhaseStatus& added = *reply.add_phases();
    added.set_name(std::string(Name(phase)));
    added.set_samples(snapshot.totals.phases[phase].count);
    added.set_seconds(snapshot.totals.phases[phase].sum);
  }
  return absl::OkStatus();
}

void Describe(const Reloaded& reload, v1::ReloadStatus& out) {
  out.set_failure(OneLine(reload.failure));
  for (const std::string& warning : reload.warnings) out.add_warnings(OneLine(warning));
  for (const std::string& key : reload.applied) out.add_applied(key);
  for (const std::string& key : reload.need_restart) out.add_need_restart(key);
}

absl::Status ServeCheck(Driver& driver, v1::CheckReply& reply) {
  const Snapshot snapshot = driver.TakeSnapshot();
  reply.set_verdict(std::string(Name(Overall(snapshot.findings))));
  reply.set_window_seconds(Seconds(snapshot.criteria.window));
  reply.set_least_samples(kLeastSamples);
  for (const Finding& finding : snapshot.findings) {
    v1::Finding& added = *reply.add_findings();
    added.set_criterion(finding.criterion);
    added.set_verdict(std::string(Name(finding.verdict)));
    added.set_samples(finding.samples);
    if (finding.value) added.set_value(*finding.value);
    added.set_limit(finding.limit);
    added.set_unit(finding.is_latency ? "seconds" : "ratio");
  }
  return absl::OkStatus();
}

absl::Status ServeFlush(const Call& call, const v1::FlushRequest& request, v1::FlushReply& reply) {
  KVTIER_RETURN_IF_ERROR(call.driver.Flush(call.is_cancelled, request.queued_only()));
  const CacheStatus cache = call.driver.CacheNow();
  reply.set_ssd_segments(cache.counters.tiers[Tier::kSsd].segments);
  reply.set_ssd_bytes(cache.used[Tier::kSsd].count());
  return absl::OkStatus();
}

}  // namespace kvtier::daemon
