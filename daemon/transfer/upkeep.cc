#include "daemon/transfer/upkeep.h"

#include "base/errors.h"
#include "base/size_text.h"
#include "daemon/ledger.h"
#include "daemon/transfer/ssd_shares.h"
#include "daemon/transfer/store_runner.h"

namespace kvtier::daemon {

Sweep Upkeep::Complete(Sweep sweep) {
  driver_.RunInSteps([&](Cache& cache) { return cache.Continue(sweep); });
  return sweep;
}

std::vector<StoreRunner*> Upkeep::ServingStores() const {
  const CacheStatus cache = driver_.CacheNow();
  std::vector<StoreRunner*> serving;
  for (const auto& store : driver_.stores()) {
    if (cache.stores[store->id()].condition != SsdCondition::kOutOfService)
      serving.push_back(store.get());
  }
  return serving;
}

Bytes Upkeep::DiskUsage() const {
  Bytes total;
  for (StoreRunner* store : ServingStores()) total += store->files().DiskUsage();
  return total;
}

Bytes Upkeep::FreedSince(Bytes disk_before) const {
  return disk_before - std::min(disk_before, DiskUsage());
}

absl::StatusOr<Upkeep::Removal> Upkeep::Remove(Sweep sweep, Bytes disk_before, GiveUp give_up) {
  sweep = Complete(std::move(sweep));
  if (driver_.shares() == nullptr) return Removal{std::move(sweep)};
  KVTIER_RETURN_IF_ERROR(Within(
      fmt::format("{} segments were removed, but their disk space is not back yet", sweep.segments),
      driver_.shares()->Apply(/*give_back=*/true, give_up)));
  return Removal{std::move(sweep), FreedSince(disk_before)};
}

absl::StatusOr<Upkeep::Removal> Upkeep::Prune(Sweep sweep, GiveUp give_up) {
  const Lock lock(mutex_);
  return Remove(std::move(sweep), DiskUsage(), give_up);
}

absl::Status Upkeep::SaveGenerations(GiveUp give_up) {
  absl::Status saved = driver_.ledger().Save(give_up);
  // The ledger alone makes it hold, so a store that is out of service is left alone.
  for (StoreRunner* store : ServingStores()) {
    if (const absl::Status copied = store->files().SaveGenerations(driver_.ledger().Copy());
        !copied.ok())
      Log(Level::kWarning, "{}", Message(copied));
  }
  return saved;
}

absl::StatusOr<Upkeep::Removal> Upkeep::RaiseGeneration(const std::string& model, uint64_t step,
                                                        GiveUp give_up) {
  driver_.RaiseGeneration(model, step);
  return RemoveOutdated({model}, give_up);
}

absl::StatusOr<Upkeep::Removal> Upkeep::ClearTenant(const std::string& tenant,
                                                    const std::string& model, GiveUp give_up) {
  for (const auto& store : driver_.stores()) store->NoteErasure(absl::OkStatus());
  driver_.ClearTenant(tenant, model);
  return RemoveOutdated({model, tenant}, give_up);
}

absl::Status Upkeep::AwaitErasure(GiveUp give_up) const {
  constexpr std::chrono::milliseconds kPollPeriod{10};
  const uint64_t clears = driver_.ledger().TenantClears();
  absl::Status first_fault;
  for (const auto& store : driver_.stores()) {
    absl::Status fault;
    for (; fault.ok() && store->files().erased() < clears;
         std::this_thread::sleep_for(kPollPeriod)) {
      const StoreStatus status = driver_.CacheNow().stores[store->id()];
      fault =
          status.condition == SsdCondition::kOutOfService ? status.reason : store->latest_erasure();
      if (fault.ok() && give_up()) fault = absl::DeadlineExceededError("it is still at it");
    }
    first_fault.Update(Within(fmt::format("nothing of the tenant is served now, but {} has not "
                                          "erased its bytes yet, and will when it can",
                                          store->name()),
                              fault));
  }
  return first_fault;
}

absl::StatusOr<Upkeep::Removal> Upkeep::RemoveOutdated(const Scope& scope, GiveUp give_up) {
  absl::Status saved = SaveGenerations(give_up);
  const std::vector<StoreRunner*> serving = ServingStores();
  const Bytes before = DiskUsage();
  for (StoreRunner* store : serving) {
    if (scope.model.empty()) store->files().RemoveDamagedIndex();
  }
  absl::StatusOr<Removal> removal;
  {
    const Lock lock(mutex_);
    const Sweep sweep{Chore::kRemoveOutdated, scope};
    removal =
        serving.empty() || scope.tenant ? Removal{Complete(sweep)} : Remove(sweep, before, give_up);
  }
  // Without the lock, since the erasure also waits for the sweeps of later clears.
  if (scope.tenant) {
    removal->sweep.spared_bytes = {};  // They have gone since, with the transfers that had them.
    const absl::Status erased = AwaitErasure(give_up);
    removal->disk_freed = FreedSince(before);
    if (!erased.ok()) removal = erased;
  }
  if (!saved.ok()) saved = driver_.ledger().Save(give_up);  // A full disk may have room now.
  KVTIER_RETURN_IF_ERROR(
      Within("nothing older is served now, but a restart could bring it back", saved));
  return removal;
}

absl::StatusOr<Sweep> Upkeep::Pin(Sweep sweep) {
  const Lock lock(mutex_);
  sweep.chore = Chore::kCountUnpinned;
  const Bytes wanted = Complete(sweep).bytes;
  const CacheStatus cache = driver_.CacheNow();
  if (cache.pinned + wanted > cache.pin_limit) {
    return Error(Code::kResourceExhausted,
                 "that is {} beside the {} already pinned, and the limit is {}; name a --key, or "
                 "unpin something",
                 FormatSize(wanted), FormatSize(cache.pinned), FormatSize(cache.pin_limit));
  }
  sweep.chore = Chore::kPin;
  sweep = Complete(std::move(sweep));
  if (sweep.spared_bytes == Bytes(0)) return sweep;
  return Error(Code::kUnavailable,
               "{} were pinned and {} were not, since the SSD takes no writes or the limit is "
               "reached; see kvtier status",
               FormatSize(sweep.bytes), FormatSize(sweep.spared_bytes));
}

Sweep Upkeep::Unpin(Sweep sweep) {
  const Lock lock(mutex_);
  sweep.chore = Chore::kUnpin;
  return Complete(std::move(sweep));
}

absl::Status Upkeep::CheckQuotas(const QuotaChanges& changes, std::optional<Bytes> ssd) {
  Quotas quotas;
  driver_.Run([&](Cache& cache) { quotas = cache.quotas(); });
  return daemon::CheckQuotas(
      WithChanges(std::move(quotas), changes), driver_.arena().size(),
      ssd.value_or(driver_.shares() == nullptr ? Bytes(0) : driver_.shares()->total()));
}

absl::Status Upkeep::ChangeQuota(const std::string& tenant,
                                 absl::FunctionRef<void(Quota&)> change) {
  const Lock lock(changing_quota_);
  Quota quota;
  driver_.Run([&](Cache& cache) { quota = cache.quotas()[tenant]; });
  change(quota);
  KVTIER_RETURN_IF_ERROR(CheckQuotas({{tenant, quota}}));
  driver_.Run([&](Cache& cache) { cache.SetQuota(tenant, quota); });
  return absl::OkStatus();
}

absl::Status Upkeep::AdoptLimits(std::optional<Bytes> ssd, std::optional<Bytes> min_free) {
  if (driver_.shares() == nullptr)
    return absl::FailedPreconditionError("the daemon has no SSD tier; restart it with --ssd-dir");
  return driver_.shares()->SetLimits(ssd, min_free);
}

absl::Status Upkeep::BeginLimits(std::optional<Bytes> ssd, std::optional<Bytes> min_free) {
  const Lock lock(mutex_);
  KVTIER_RETURN_IF_ERROR(AdoptLimits(ssd, min_free));
  // The core goes on, and tries again after a failure, whether or not someone waits.
  if (ssd) driver_.shares()->Apply(/*give_back=*/false, [] { return true; }).IgnoreError();
  return absl::OkStatus();
}

absl::StatusOr<Upkeep::Removal> Upkeep::SetLimits(std::optional<Bytes> ssd,
                                                  std::optional<Bytes> min_free, GiveUp give_up) {
  const Lock lock(mutex_);
  const CacheStatus before = driver_.CacheNow();
  const Bytes disk_before = DiskUsage();
  KVTIER_RETURN_IF_ERROR(AdoptLimits(ssd, min_free));
  if (ssd) KVTIER_RETURN_IF_ERROR(driver_.shares()->Apply(/*give_back=*/false, give_up));
  for (StoreRunner* store : ServingStores()) {
    const absl::Status room = store->files().CheckReserve();
    driver_.Run([&](Cache& cache) { cache.SetReserve(store->id(), room); });
  }

  const CacheStatus after = driver_.CacheNow();
  Removal removal{.disk_freed = FreedSince(disk_before)};
  removal.sweep.segments = after.counters.tiers[Tier::kSsd].tallies[Tally::kEvictedByOperator] -
                           before.counters.tiers[Tier::kSsd].tallies[Tally::kEvictedByOperator];
  removal.sweep.freed[Tier::kSsd] =
      after.counters.removed_from_ssd - before.counters.removed_from_ssd;
  removal.sweep.spared_bytes = after.SumOfStores(&StoreStatus::excess);
  return removal;
}

}  // namespace kvtier::daemon
