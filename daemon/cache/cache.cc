#include "daemon/cache/cache.h"

#include "base/errors.h"
#include "base/limits.h"
#include "base/overloaded.h"
#include "daemon/cache/holds.h"
#include "daemon/cache/loads.h"
#include "daemon/cache/namespaces.h"
#include "daemon/cache/ssd/attachment.h"
#include "daemon/cache/sweeper.h"
#include "daemon/cache/watches.h"

namespace kvtier::daemon {

CacheConfig CacheConfig::For(Bytes ram, std::vector<StoreSize> stores) {
  Bytes index;
  for (const StoreSize& store : stores) index += store.index;
  // Twice the segments that can fit, for nodes without one, and room for the longest chain.
  const size_t entries = 2 * (ram / kPageSize + index / IndexCost(1, 1) + kMaxKeysPerCall);
  const size_t writers = std::max<size_t>(stores.size(), 1);
  return {.ram = ram,
          .stores = std::move(stores),
          .read_window = std::min(ram / 4, MiB(128)),
          .write_window = std::min(ram / 4 / writers, MiB(128)),
          .max_entries = entries};
}

// Each part is given the parts that it uses, which are declared before it.
struct Cache::Parts {
  explicit Parts(const CacheConfig& config) : context{config} {
    while (attachments.size() < config.stores.size())
      attachments.emplace_back(ssd, attachments.size(), spaces);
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
    context.counters.Count(Tier::kRam, Tally::kColdLeaseGone);
    if (lease) return Invalidated();
    return absl::NotFoundError(
        "lease is unknown: it has expired, was released, or is from before a restart; call Acquire "
        "again");
  }

  void Expire(LeaseId lease) {
    leases.Find(lease)->CountExpiry(context.counters);
    EndLease(lease);
  }

  void EndSomeOrphans() {
    constexpr size_t kSegmentsInAStep = 128;
    for (size_t segments = 0; segments < kSegmentsInAStep && !orphans.empty(); orphans.pop_back()) {
      const std::shared_ptr<Lease> lease = leases.Find(orphans.back());
      if (!lease) continue;  // It has expired meanwhile.
      segments += lease->segments.size();
      EndLease(orphans.back());
    }
  }

  // A look passes every lease and hold, so a worker gets at most one in each short period.
  void EndIdleClaimsFor(WorkerId starved, const absl::btree_set<TenantId>& owing) {
    const Time now = context.now;
    if (now >= next_look_at_claims) {
      next_look_at_claims = now + kIdleClaimTime / 8;
      looked_for.clear();
    }
    if (!looked_for.insert(starved).second) return;
    loads.KeepWaitingLeasesActive();
    std::vector<IdleClaim> claims;
    leases.ListIdle(starved, now - kIdleClaimTime, claims);
    holds.ListIdle(starved, now - kIdleClaimTime, claims);
    std::map<TenantId, std::vector<IdleClaim>> by_tenant;
    for (const IdleClaim& claim : claims) {
      if (owing.contains(claim.tenant->id)) by_tenant[claim.tenant->id].push_back(claim);
    }
    for (auto& [id, own] : by_tenant) {
      const Tenant& tenant = *own.front().tenant;
      const bool has_all = !tenant.quota.ram.limit && !context.tenants.HasRival(tenant);
      for (const IdleClaim& claim : ClaimsToEnd(
               std::move(own), has_all ? ram.capacity() : Bytes(tenant.used[Resource::kRam]))) {
        ++context.counters.revoked_claims;
        std::visit(Overloaded{[&](LeaseId lease) { Expire(lease); },
                              [&](TransferId hold) { holds.Cancel(hold); }},
                   claim.id);
      }
    }
  }

  void SampleSsd(Segment* declined) {
    if (!context.costs.ssd_serves || !ssd.exists() || !policy->DoubtsSsd() ||
        !context.costs.speeds[Tier::kSsd].WantsSample(context.now))
      return;
    if (Segment* segment = declined != nullptr ? declined : ssd.victims().OfAnyone())
      reads.Sample(*segment);
  }

  void NoteServingStores() {
    const StoreSet before = std::exchange(serving, ssd.serving());
    context.costs.ssd_serves = serving != 0 || !ssd.exists();
    if ((before & ~serving) != 0) loads.GiveUpOnStores();
  }

  CoreContext context;
  const std::unique_ptr<Policy> policy =
      MakePolicy(context.config.policy, context.config.max_entries, context.costs);
  Inventory inventory{*policy,
                      context,
                      {[this](const Segment& segment) { gpu.Reconcile(segment); },
                       [this](const Node& node) { watches.NoteChange(node); }}};
  Watches watches{context, inventory};
  SsdTier ssd{context, inventory};
  RamSpace ram{context, inventory, ssd};
  GpuSpace gpu{context, inventory};
  Namespaces spaces{context, inventory};
  Chains chains{context, inventory, ssd};
  Leases leases{context, inventory, ssd, chains};
  Reads reads{context, inventory, ssd, ram};
  Loads loads{context, inventory, ssd, ram, gpu, reads};
  Holds holds{context, inventory, ssd, ram, chains};
  Sweeper sweeper{context, inventory, ssd, ram, spaces};
  std::deque<StoreAttachment> attachments;  // By store.
  StoreSet serving = ssd.serving();
  Time policy_clock;
  Time next_look_at_claims;
  absl::btree_set<WorkerId> looked_for;
  std::vector<LeaseId> orphans;  // The leases of workers that have gone.
};

Cache::Cache(const CacheConfig& config) : parts_(std::make_unique<Parts>(config)) {}

Cache::~Cache() = default;

void Cache::DetachStore(StoreId store, absl::Status why) {
  parts_->attachments[store].Detach(std::move(why));
}

bool Cache::StoreIsIdle(StoreId store) const { return parts_->attachments[store].idle(); }

bool Cache::ForgetStore(StoreId store) { return parts_->attachments[store].Forget(); }

absl::Status Cache::Recover(StoreId store,
                            absl::FunctionRef<absl::Status(const RecordFilters&)> scan,
                            Bytes addresses, bool can_punch) {
  StoreAttachment& attachment = parts_->attachments[store];
  absl::Status status = scan(attachment.BeginRecovery(addresses, can_punch));
  attachment.EndRecovery();
  if (status.ok()) attachment.Attach();
  return status;
}

void Cache::AdvanceTo(Time now) {
  CoreContext& context = parts_->context;
  if (parts_->ssd.working()) {
    context.counters.blocked +=
        (now - context.now) *
        static_cast<int64_t>(parts_->loads.short_of_ram() + parts_->holds.short_of_ram());
  }
  parts_->ssd.Tick(now - std::exchange(context.now, now));
  if (!context.config.given_policy_clock) parts_->policy->AdvanceTo(now);
  for (const LeaseId lease : parts_->leases.Expired()) parts_->Expire(lease);
  context.tenants.Tick(context.unix_time());
  parts_->sweeper.Tick();
  parts_->holds.CancelExpired();
}

void Cache::SetPolicyClock(Time now) {
  parts_->policy_clock = std::max(parts_->policy_clock, now);
  parts_->policy->AdvanceTo(parts_->policy_clock);
}

std::vector<Order> Cache::TakeOrders() {
  std::vector<Order>& orders = parts_->context.orders;
  SsdTier& ssd = parts_->ssd;
  ssd.BeginStep();
  parts_->NoteServingStores();
  parts_->EndSomeOrphans();
  parts_->sweeper.TrimToLimits();
  ssd.usage().Step();
  ssd.PumpResizes([this](StoreId store) { return parts_->sweeper.ShrinkSsd(store); });
  ssd.PumpWrites();
  // Each can unblock another: a skipped write frees a victim, and a finished hold its chain.
  for (bool moved = true; moved;) {
    const size_t ordered = orders.size();
    for (const auto& [starved, owing] : parts_->ram.TakeStarved())
      parts_->EndIdleClaimsFor(starved, owing);
    parts_->loads.Retry();
    parts_->holds.Retry();
    const Bytes unwritten = ssd.unwritten();
    ssd.PumpWrites();
    moved = orders.size() > ordered || ssd.unwritten() < unwritten || parts_->ram.has_news();
  }
  return std::exchange(orders, {});
}

bool Cache::has_backlog() const {
  return !parts_->orphans.empty() || is_saving_uses() || parts_->ssd.is_evicting() ||
         parts_->sweeper.is_trimming();
}

void Cache::BeginSavingUses() { parts_->ssd.usage().Begin(); }

bool Cache::is_saving_uses() const { return parts_->ssd.usage().is_saving(); }

bool Cache::EndSomeProbation() { return parts_->ssd.EndSomeProbation(); }

void Cache::Complete(const OrderDone& done) {
  Parts& parts = *parts_;
  std::visit(Overloaded{[&](const ReadDone& read) { parts.loads.Complete(read); },
                        [&](const PromotionDone& promotion) {
                          if (!promotion.succeeded) parts.gpu.DropAll(promotion.pool);
                          parts.loads.Complete(promotion);
                        },
                        [&](const CopyDone& copy) {
                          if (copy.broken_pool) parts.gpu.DropAll(*copy.broken_pool);
                          if (!parts.loads.Complete(copy)) parts.holds.Complete(copy);
                        },
                        [&](const auto& of_store) { parts.ssd.Complete(of_store); }},
             done);
}

absl::Status Cache::OpenNamespace(WorkerId worker, const NamespaceRecord& record) {
  const Digest digest = record.digest;
  KVTIER_RETURN_IF_ERROR(parts_->spaces.Open(
      worker, record, [this](const Namespace& unused) { parts_->sweeper.Evict(unused); }));
  parts_->ssd.CompleteRows(**parts_->spaces.Resolve(worker, {digest}));
  return absl::OkStatus();
}

void Cache::CloseNamespace(WorkerId worker, const Digest& space) {
  parts_->spaces.Close(worker, space);
}

void Cache::DetachWorker(WorkerId worker) {
  parts_->loads.CancelAllOf(worker);
  parts_->holds.CancelAllOf(worker);
  for (const LeaseId lease : parts_->leases.ForgetWorker(worker)) parts_->orphans.push_back(lease);
  parts_->EndSomeOrphans();
  parts_->spaces.ForgetWorker(worker);
}

absl::StatusOr<Hit> Cache::Probe(WorkerId worker, const ChainRef& chain, uint32_t have,
                                 const LoaderPools& pools) const {
  KVTIER_ASSIGN_OR_RETURN(const Namespace* space,
                          parts_->ResolveLookup(worker, chain, have, pools));
  return LongestHit(*space, space->Find(chain.keys), have, {*space, parts_->ssd.serving(), pools});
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

absl::StatusOr<Survey> Cache::SurveyOf(WorkerId worker, const ChainRef& chain) const {
  KVTIER_ASSIGN_OR_RETURN(const Namespace* space, parts_->spaces.Resolve(worker, chain));
  const Shape& shape = space->shape();
  Survey survey;
  for (size_t slot = 0; slot < space->slot_count(); ++slot) {
    const uint32_t group = space->GroupOf(slot);
    const uint32_t copy = slot - space->FirstSlot(group);
    survey.slots.push_back(
        {group, shape.groups[group].replicated ? copy * shape.tensor_parallel : copy});
  }
  const Reach reach(*space, parts_->ssd.serving(), {});
  for (const Node* node : space->Find(chain.keys)) {
    for (size_t slot = 0; slot < space->slot_count(); ++slot) {
      const Segment* segment = node == nullptr ? nullptr : node->at(slot);
      survey.sizes.push_back(reach.Serves(segment) ? segment->size() : Bytes(0));
    }
  }
  return survey;
}

PrefillCurve Cache::PrefillOf(WorkerId worker, const Digest& space) const {
  const absl::StatusOr<Namespace*> found = parts_->spaces.Resolve(worker, {space});
  const Costs& costs = parts_->context.costs;
  return found.ok() ? costs.Prefill((*found)->id()) : costs.PrefillOfAll();
}

bool Cache::RenewsLease(const AcquireCall& call) const {
  const absl::StatusOr<Namespace*> space = parts_->spaces.Resolve(call.worker, call.chain);
  return space.ok() && parts_->leases.Renews(call, **space);
}

absl::StatusOr<std::string> Cache::Lend(WorkerId worker, const ChainRef& chain, uint32_t slot,
                                        LeaseId id) {
  KVTIER_ASSIGN_OR_RETURN(const Namespace* space, parts_->spaces.Resolve(worker, chain));
  const Node* node = space->Find(chain.keys[0]);
  Segment* segment = node == nullptr ? nullptr : node->at(slot);
  KVTIER_RETURN_IF_ERROR(parts_->leases.Lend(worker, *space, segment, id));
  const Note note = space->NoteOf(*node);
  return note ? *note : std::string();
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
  parts_->ssd.StartFlush(flush, queued_only);
}

absl::Status Cache::Report(WorkerId worker, const Digest& space, const RequestReport& report) {
  KVTIER_ASSIGN_OR_RETURN(const Namespace* found, parts_->spaces.Resolve(worker, {space}));
  parts_->context.costs.NotePrefill(found->id(), report.prefill_start, report.prefill_tokens,
                                    report.prefill_time.value_or(Duration()));
  if (!report.last_key.empty())
    parts_->policy->Told(found->id(), report.last_key, report.hint, report.output_tokens);
  return absl::OkStatus();
}

const NamespaceRecord* Cache::RecordOf(WorkerId worker, const Digest& space) const {
  const absl::StatusOr<Namespace*> found = parts_->spaces.Resolve(worker, {space});
  return found.ok() ? &(*found)->record : nullptr;
}

SizingFacts Cache::SizingFactsOf(WorkerId worker, const Digest& space) const {
  const absl::StatusOr<Namespace*> found = parts_->spaces.Resolve(worker, {space});
  if (!found.ok()) return {};
  const Namespace& opened = **found;
  return {absl::HashOf(space, opened.record.generation),
          {opened.shape().tokens_per_segment, opened.MeanPositionSize()},
          parts_->context.costs.ReportedPrefill(opened.id()),
          {parts_->ram.capacity(), parts_->ssd.capacity()},
          PublishTotalsOf(parts_->context.counters)};
}

const NamespaceRecord* Cache::RecordOf(LeaseId lease) const {
  const std::shared_ptr<Lease> live = parts_->leases.Find(lease);
  return live ? &live->space.record : nullptr;
}

std::vector<const NamespaceRecord*> Cache::OpenedBy(WorkerId worker) const {
  std::vector<const NamespaceRecord*> records;
  for (const Namespace* space : parts_->spaces.OpenedBy(worker)) records.push_back(&space->record);
  return records;
}

std::vector<TenantStatus> Cache::ListTenants() const {
  std::vector<TenantStatus> list;
  for (const auto& [name, tenant] : parts_->context.tenants.all()) {
    if (tenant.configured || !tenant.spaces.empty())
      list.push_back({tenant.ShortName(), tenant.configured, tenant.active, tenant.quota,
                      Bytes(tenant.used[Resource::kRam]), Bytes(tenant.used[Resource::kSsd])});
  }
  return list;
}

Quotas Cache::quotas() const {
  Quotas quotas;
  for (const Tenant* tenant : parts_->context.tenants.configured())
    quotas[tenant->name] = tenant->quota;
  return quotas;
}

std::vector<NamespaceStatus> Cache::ListNamespaces() const { return parts_->spaces.Status(); }

const SeriesTable& Cache::series() const { return parts_->context.series; }

std::vector<std::string> Cache::Models() const { return parts_->spaces.Models(); }

const DecisionLog& Cache::decisions() const { return parts_->context.decisions; }

void Cache::StartResize(TransferId resize, StoreId store, const StoreSize& size, Reclaim reclaim) {
  parts_->ssd.StartResize(resize, store, size, reclaim);
}

void Cache::RaiseEntryLimit(size_t entries) {
  parts_->context.config.max_entries = std::max(parts_->context.config.max_entries, entries);
}

void Cache::SetReserve(StoreId store, const absl::Status& status) {
  parts_->ssd.SetReserve(store, status);
}

void Cache::Outdate(GenerationOf generation_of) {
  parts_->spaces.Outdate(generation_of);
  for (StoreAttachment& attachment : parts_->attachments) attachment.Outdate(generation_of);
  parts_->holds.CancelOutdated();
}

void Cache::EndOutdatedLeases() {
  for (const LeaseId lease : parts_->leases.Outdated()) parts_->Expire(lease);
}

bool Cache::HoldsOutdated(StoreId store) const { return parts_->ssd.HoldsOutdated(store); }

void Cache::SetQuota(std::string_view tenant, const std::optional<Quota>& quota) {
  CoreContext& context = parts_->context;
  context.tenants.Configure(tenant, quota);
  if (const Tenant* known = context.tenants.Find(tenant)) {
    for (Namespace* space : known->spaces) space->ChooseSeries();
  }
  if (!quota) context.series.Forget(tenant);
}

void Cache::SetTenantIdleTime(Duration time) { parts_->context.tenants.set_idle_time(time); }

absl::StatusOr<WatchId> Cache::BeginWatch(WorkerId worker, const Digest& space) {
  KVTIER_ASSIGN_OR_RETURN(const Namespace* found, parts_->spaces.Resolve(worker, {space}));
  return parts_->watches.Begin(worker, *found);
}

absl::StatusOr<WatchStep> Cache::NextOfWatch(WorkerId worker, const Digest& space, WatchId watch) {
  KVTIER_ASSIGN_OR_RETURN(const Namespace* found, parts_->spaces.Resolve(worker, {space}));
  return parts_->watches.Next(watch, *found, parts_->ssd.serving());
}

void Cache::EndWatch(WatchId watch) { parts_->watches.End(watch); }

bool Cache::Continue(Sweep& sweep) { return parts_->sweeper.Continue(sweep); }

void Cache::NoteFailedRestore(LeaseId lease, Shortfall why) {
  if (const auto live = parts_->leases.Find(lease))
    live->CountRestore({live->have, why}, parts_->context);
}

void Cache::Confirm(TransferId publish) { parts_->holds.Confirm(publish); }

void Cache::Cancel(TransferId transfer) {
  if (!parts_->loads.Cancel(transfer)) parts_->holds.Cancel(transfer);
}

bool Cache::IsOpenView(WorkerId worker, TransferId view) const {
  return parts_->loads.IsOpenView(view, worker);
}

const CacheCounters& Cache::counters() const { return parts_->context.counters; }

uint64_t Cache::WritesQueuedBefore(Time time) const { return parts_->ssd.QueuedBefore(time); }

CacheStatus Cache::Status() const {
  const Parts& parts = *parts_;
  const auto& tenants = parts.context.tenants.all();
  const Tenant& unnamed = tenants.begin()->second;
  CacheStatus status{
      .counters = parts.context.counters,
      .stores = parts.ssd.Status(),
      .unique = parts.inventory.unique_bytes(),
      .unwritten = parts.ssd.unwritten(),
      .pinned = parts.inventory.pinned_bytes(),
      .pin_limit = parts.ssd.PinLimit(),
      .entries = parts.inventory.entries(),
      .remembered = parts.policy->remembered(),
      .tenants = tenants.size() - (unnamed.configured || !unnamed.spaces.empty() ? 0 : 1),
      .namespaces = parts.spaces.size(),
      .leases = parts.leases.size(),
      .loads = parts.loads.size(),
      .holds = parts.holds.size()};
  status.capacity[Tier::kGpu] = parts.context.config.gpu * parts.context.config.gpu_pools;
  status.capacity[Tier::kRam] = parts.ram.capacity();
  status.capacity[Tier::kSsd] = parts.ssd.capacity();
  status.used[Tier::kGpu] = parts.gpu.used();
  status.used[Tier::kRam] = parts.ram.used();
  status.used[Tier::kSsd] = parts.ssd.used();
  return status;
}

}  // namespace kvtier::daemon
