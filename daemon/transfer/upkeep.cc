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

absl::StatusOr<Upkeep::Removal> Upkeep::RaiseGeneration(const std::string& model, uint64_t step,
                                                        GiveUp give_up) {
  driver_.RaiseGeneration(model, step);
  absl::Status saved = driver_.ledger().Save(give_up);
  // The ledger alone makes it hold, so a store that is out of service is left alone.
  const std::vector<StoreRunner*> serving = ServingStores();
  const Bytes before = DiskUsage();
  for (StoreRunner* store : serving) {
    if (model.empty()) store->files().RemoveDamagedIndex();
    if (const absl::Status copied = store->files().SaveGenerations(driver_.ledger().Copy());
        !copied.ok())
      Log(Level::kWarning, "{}", Message(copied));
  }
  const Lock lock(mutex_);
  const Sweep sweep{Chore::kRemoveOutdated, model};
  absl::StatusOr<Removal> removal =
      serving.empty() ? Removal{Complete(sweep)} : Remove(sweep, before, give_up);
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
