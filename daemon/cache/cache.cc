#include "daemon/cache/cache.h"

#include "base/errors.h"
#include "base/limits.h"
#include "base/overloaded.h"
#include "daemon/cache/holds.h"
#include "daemon/cache/loads.h"
#include "daemon/cache/namespaces.h"
#include "daemon/cache/ssd_attachment.h"
#include "daemon/cache/sweeper.h"

namespace kvtier::daemon {

CacheConfig CacheConfig::For(Bytes ram, Bytes ssd, Bytes index) {
  // Twice the segments that can fit, for nodes without one, and room for the longest chain.
  const size_t entries = 2 * (ram / kPageSize + index / IndexCost(1, 1) + kMaxKeysPerCall);
  return {.ram = ram,
          .ssd = ssd,
          .index = index,
          .ssd_headroom = std::min(ssd / 256, MiB(256)),
          .io_window = std::min(ram / 4, MiB(128)),
          .max_entries = entries};
}

struct Cache::Parts {
  explicit Parts(const CacheConfig& config) : tiers(config) {
    while (promotions.size() < config.gpu_pools) promotions.emplace_back(tiers, promotions.size());
  }

  void EndLease(LeaseId lease) {
    loads.CloseViews(lease, std::nullopt);
    leases.End(lease);
  }

  absl::StatusOr<Namespace*> ResolveLookup(WorkerId worker, const ChainRef& chain, uint32_t have,
                                           const LoaderPools& pools) const {
    KVTIER_ASSIGN_OR_RETURN(Namespace * space, spaces.Resolve(worker, chain));
    if (have > chain.keys.size())
      return Invalid("have is {}, but the chain has {} keys", have, chain.keys.size());
    if (pools.size() > 1 && pools.size() != space->shape().shards()) {
      return Invalid("devices has {} entries, but the namespace has {} shards", pools.size(),
                     space->shape().shards());
    }
    return space;
  }

  absl::StatusOr<std::shared_ptr<Lease>> ResolveLease(LeaseId id) {
    std::shared_ptr<Lease> lease = leases.Find(id);
    if (lease && !lease->space.invalidated) return lease;
    tiers.context.counters.Count(Tier::kRam, Tally::kColdLeaseGone);
    if (lease) return Invalidated();
    return absl::NotFoundError(
        "lease is unknown: it has expired, was released, or is from before a restart; call Acquire "
        "again");
  }

  void Expire(LeaseId lease) {
    leases.Find(lease)->CountExpiry(tiers.context.counters);
    EndLease(lease);
  }

  void EndIdleClaims() {
    const auto starved = tiers.ram.TakeStarved();
    const Time now = tiers.context.now;
    if (!starved || (!starved->is_news && now < next_look_at_claims)) return;
    next_look_at_claims = now + kIdleClaimTime / 8;
    std::vector<IdleClaim> claims;
    leases.ListIdle(starved->worker, now - kIdleClaimTime, claims);
    holds.ListIdle(starved->worker, now - kIdleClaimTime, claims);
    for (const IdleClaim& claim : ClaimsToEnd(std::move(claims), tiers.ram.capacity())) {
      ++tiers.context.counters.revoked_claims;
      std::visit(Overloaded{[&](LeaseId lease) { Expire(lease); },
                            [&](TransferId hold) { holds.Cancel(hold); }},
                 claim.id);
    }
  }

  void SampleSsd(Segment* declined) {
    if (!tiers.health.serves() || !tiers.policy->DoubtsSsd() ||
        !tiers.context.costs.speeds[Tier::kSsd].WantsSample(tiers.context.now))
      return;
    if (Segment* segment = declined != nullptr ? declined : tiers.inventory.Victim(Pool::kSsd))
      reads.Sample(*segment);
  }

  Time policy_clock;
  Time next_look_at_claims;
  bool ssd_served = true;
  Tiers tiers;
  Namespaces spaces{tiers.context.costs};
  Leases leases{tiers};
  Reads reads{tiers};
  std::deque<Promotions> promotions;
  Loads loads{tiers, reads, promotions};
  Holds holds{tiers};
  Sweeper sweeper{tiers, spaces};
  SsdAttachment attachment{tiers, spaces};
};

Cache::Cache(const CacheConfig& config) : parts_(std::make_unique<Parts>(config)) {}

Cache::~Cache() = default;

void Cache::DetachSsd(absl::Status why) { parts_->attachment.Detach(std::move(why)); }

bool Cache::SsdIsIdle() const { return parts_->tiers.health.idle(); }

bool Cache::ForgetSsd() { return parts_->attachment.Forget(); }

absl::Status Cache::Recover(absl::FunctionRef<absl::Status(const RecordFilters&)> scan,
                            Bytes addresses, bool can_punch) {
  absl::Status status = scan(parts_->attachment.BeginRecovery(addresses, can_punch));
  parts_->attachment.EndRecovery();
  if (status.ok()) parts_->attachment.Attach();
  return status;
}

void Cache::AdvanceTo(Time now) {
  CoreContext& context = parts_->tiers.context;
  if (parts_->tiers.writes.working()) {
    context.counters.blocked +=
        (now - context.now) *
        static_cast<int64_t>(parts_->loads.short_of_ram() + parts_->holds.short_of_ram());
  }
  const Duration passed = now - std::exchange(context.now, now);
  const SsdSpace& ssd = parts_->tiers.ssd;
  parts_->tiers.health.Tick(passed, ssd.committed() < ssd.changes());
  if (!context.config.given_policy_clock) parts_->tiers.policy->AdvanceTo(now);
  for (const LeaseId lease : parts_->leases.Expired()) parts_->Expire(lease);
  parts_->sweeper.Tick();
  parts_->holds.CancelExpired();
}

void Cache::SetPolicyClock(Time now) {
  parts_->policy_clock = std::max(parts_->policy_clock, now);
  parts_->tiers.policy->AdvanceTo(parts_->policy_clock);
}

std::vector<Order> Cache::TakeOrders() {
  std::vector<Order>& orders = parts_->tiers.context.orders;
  WriteBehind& writes = parts_->tiers.writes;
  const bool serves = parts_->tiers.health.serves();
  if (std::exchange(parts_->ssd_served, serves) && !serves) parts_->loads.GiveUpOnSsd();
  parts_->tiers.sizer.Pump();
  writes.Pump();
  // Each can unblock another: a skipped write frees a victim, and a finished hold its chain.
  for (bool moved = true; moved;) {
    const size_t ordered = orders.size();
    parts_->EndIdleClaims();
    parts_->loads.Retry();
    parts_->holds.Retry();
    const Bytes unwritten = writes.unwritten();
    writes.Pump();
    moved =
        orders.size() > ordered || writes.unwritten() < unwritten || parts_->tiers.ram.has_news();
  }
  return std::exchange(orders, {});
}

absl::Status Cache::OpenNamespace(WorkerId worker, NamespaceRecord record) {
  return parts_->spaces.Open(worker, std::move(record),
                             [this](const Namespace& unused) { parts_->sweeper.Evict(unused); });
}

void Cache::CloseNamespace(WorkerId worker, const Digest& space) {
  parts_->spaces.Close(worker, space);
}

void Cache::DetachWorker(WorkerId worker) {
  parts_->loads.CancelAllOf(worker);
  parts_->holds.CancelAllOf(worker);
  for (const LeaseId lease : parts_->leases.ForgetWorker(worker)) parts_->EndLease(lease);
  parts_->spaces.ForgetWorker(worker);
}

absl::StatusOr<Hit> Cache::Probe(WorkerId worker, const ChainRef& chain, uint32_t have,
                                 const LoaderPools& pools) const {
  KVTIER_ASSIGN_OR_RETURN(const Namespace* space,
                          parts_->ResolveLookup(worker, chain, have, pools));
  return LongestHit(*space, space->Find(chain.keys), have,
                    {*space, parts_->tiers.health.serves(), pools});
}

absl::StatusOr<Acquired> Cache::Acquire(const AcquireCall& call) {
  KVTIER_ASSIGN_OR_RETURN(Namespace * space,
                          parts_->ResolveLookup(call.worker, call.chain, call.have, call.pools));
  KVTIER_ASSIGN_OR_RETURN(Leases::Grant grant, parts_->leases.Acquire(call, *space));
  if (grant.replaced != LeaseId{}) parts_->EndLease(grant.replaced);
  if (grant.is_new) parts_->reads.ReadAhead(parts_->leases.Find(grant.answer.lease), call.have);
  parts_->SampleSsd(grant.replaced == LeaseId{} ? grant.declined_on_ssd : nullptr);
  return std::move(grant.answer);
}

bool Cache::Release(WorkerId worker, LeaseId lease) {
  // Another worker's views can end before the lease does, so only open ones prove anything to it.
  if (!parts_->leases.IsOwner(worker, lease)) return parts_->loads.CloseViews(lease, worker) > 0;
  parts_->EndLease(lease);
  return true;
}

void Cache::ReadAhead(LeaseId lease, uint32_t position) {
  if (const auto live = parts_->leases.Find(lease)) parts_->reads.ReadAhead(live, position);
}

absl::StatusOr<ViewReady> Cache::PlanView(const ViewCall& call) {
  KVTIER_ASSIGN_OR_RETURN(const std::shared_ptr<Lease> lease, parts_->ResolveLease(call.lease));
  return parts_->loads.PlanView(call, *lease);
}

absl::Status Cache::StartLoad(const LoadCall& call) {
  KVTIER_ASSIGN_OR_RETURN(std::shared_ptr<Lease> lease, parts_->ResolveLease(call.lease));
  return parts_->loads.StartLoad(call, std::move(lease));
}

absl::Status Cache::StartView(const ViewCall& call) {
  KVTIER_ASSIGN_OR_RETURN(std::shared_ptr<Lease> lease, parts_->ResolveLease(call.lease));
  return parts_->loads.StartView(call, std::move(lease));
}

absl::Status Cache::StartPublish(const PublishCall& call) {
  KVTIER_ASSIGN_OR_RETURN(Namespace * space, parts_->spaces.Resolve(call.worker, call.chain));
  return parts_->holds.Begin(call, *space);
}

void Cache::StartFlush(TransferId flush, bool queued_only) {
  parts_->tiers.writes.Flush(flush, !queued_only);
}

absl::Status Cache::NotePrefill(WorkerId worker, const Digest& space, Tokens start, Tokens length,
                                Duration time) {
  KVTIER_ASSIGN_OR_RETURN(const Namespace* found, parts_->spaces.Resolve(worker, {space}));
  parts_->tiers.context.costs.NotePrefill(found->id(), start, length, time);
  return absl::OkStatus();
}

const NamespaceRecord* Cache::RecordOf(WorkerId worker, const Digest& space) const {
  const absl::StatusOr<Namespace*> found = parts_->spaces.Resolve(worker, {space});
  return found.ok() ? &(*found)->record : nullptr;
}

SsdCondition Cache::ssd_condition() const { return parts_->tiers.health.condition(); }

std::vector<std::string> Cache::Models() const { return parts_->spaces.Models(); }

const DecisionLog& Cache::decisions() const { return parts_->tiers.context.decisions; }

void Cache::StartSsdResize(TransferId resize, const CacheConfig& sizes, bool give_back) {
  CacheConfig& config = parts_->tiers.context.config;
  config.ssd = sizes.ssd;
  config.index = sizes.index;
  config.ssd_headroom = sizes.ssd_headroom;
  config.max_entries = std::max(config.max_entries, sizes.max_entries);
  parts_->tiers.sizer.Start(resize, give_back);
}

void Cache::SetSsdReserve(const absl::Status& status) { parts_->tiers.health.SetReserve(status); }

void Cache::Outdate(absl::FunctionRef<uint64_t(std::string_view)> generation_of) {
  parts_->spaces.Outdate(generation_of);
  parts_->attachment.Outdate(generation_of);
  parts_->holds.CancelOutdated();
}

bool Cache::Continue(Sweep& sweep) { return parts_->sweeper.Continue(sweep); }

void Cache::NoteFailedRestore(LeaseId lease, Shortfall why) {
  if (const auto live = parts_->leases.Find(lease))
    live->CountRestore({live->have, why}, parts_->tiers.context.counters);
}

void Cache::Confirm(TransferId publish) { parts_->holds.Confirm(publish); }

void Cache::Cancel(TransferId transfer) {
  if (!parts_->loads.Cancel(transfer)) parts_->holds.Cancel(transfer);
}

bool Cache::IsOpenView(WorkerId worker, TransferId view) const {
  return parts_->loads.IsOpenView(view, worker);
}

void Cache::CopyDone(TransferId transfer, size_t batch, bool succeeded) {
  if (parts_->loads.CopyDone(transfer, batch, succeeded)) return;
  if (!succeeded) parts_->holds.Cancel(transfer);
  parts_->holds.CopyDone(transfer, batch);
}

void Cache::PromotionDone(GpuPoolId pool, SegmentId segment, bool succeeded) {
  parts_->promotions[pool].Done(parts_->tiers.inventory[segment], succeeded);
}

void Cache::EmptyGpuPool(GpuPoolId pool) { parts_->tiers.gpu.DropAll(pool); }

void Cache::SsdProbeDone(const absl::Status& status) { parts_->tiers.health.ProbeDone(status); }

void Cache::SsdResizeDone(const absl::Status& status) { parts_->tiers.sizer.Done(status); }

void Cache::ReadDone(SegmentId segment, const absl::Status& status, const Timings& timings) {
  parts_->loads.ReadDone(parts_->tiers.inventory[segment], status, timings);
}

void Cache::WriteDone(SegmentId segment, const absl::StatusOr<uint64_t>& checksum, Bytes unused) {
  parts_->tiers.writes.WriteDone(parts_->tiers.inventory[segment], checksum, unused);
}

void Cache::IndexCommitted(uint64_t changes, const absl::Status& status) {
  parts_->tiers.ssd.Committed(changes);
  parts_->tiers.writes.CommitDone(status);
  if (!status.ok()) parts_->tiers.sizer.CommitFailed(status);
}

const CacheCounters& Cache::counters() const { return parts_->tiers.context.counters; }

uint64_t Cache::WritesQueuedBefore(Time time) const {
  return parts_->tiers.writes.QueuedBefore(time);
}

CacheStatus Cache::Status() const {
  const Tiers& tiers = parts_->tiers;
  CacheStatus status{.counters = tiers.context.counters,
                     .unique = tiers.inventory.unique_bytes(),
                     .erasing = tiers.ssd.erasing(),
                     .live_rows = tiers.ssd.live_rows(),
                     .unwritten = tiers.writes.unwritten(),
                     .write_error = tiers.writes.last_error(),
                     .ssd_condition = tiers.health.condition(),
                     .ssd_reason = tiers.health.reason(),
                     .ssd_attached = tiers.health.attached(),
                     .ssd_excess = tiers.ssd.excess(),
                     .pinned = tiers.inventory.pinned_bytes(),
                     .pin_limit = tiers.PinLimit(),
                     .entries = tiers.inventory.entries(),
                     .remembered = tiers.policy->remembered(),
                     .namespaces = parts_->spaces.size(),
                     .leases = parts_->leases.size(),
                     .loads = parts_->loads.size(),
                     .holds = parts_->holds.size()};
  status.capacity[Tier::kGpu] = tiers.context.config.gpu * tiers.context.config.gpu_pools;
  status.used[Tier::kGpu] = tiers.gpu.used();
  status.capacity[Tier::kRam] = tiers.ram.capacity();
  status.capacity[Tier::kSsd] = tiers.context.config.ssd;
  status.used[Tier::kRam] = tiers.ram.used();
  status.used[Tier::kSsd] = tiers.ssd.used();
  return status;
}

}  // namespace kvtier::daemon
