#pragma once

#include "daemon/transfer/driver.h"

namespace kvtier::daemon {

// What an operator does to a running cache. One operation runs at a time, in slices, so that
// workers are served in between.
//
// Thread-safe.
class Upkeep {
 public:
  using GiveUp = absl::FunctionRef<bool()>;

  struct Removal {
    Sweep sweep;
    Bytes disk_freed;  // By du.
  };

  explicit Upkeep(Driver& driver) : driver_(driver) {}

  absl::StatusOr<Removal> Prune(Sweep sweep, GiveUp give_up);
  // `step` is kOneInvalidation or kOneClear. No lookup finds anything older from the start of the
  // call, and on success, not after a restart either.
  absl::StatusOr<Removal> RaiseGeneration(const std::string& model, uint64_t step, GiveUp give_up);
  // Like a clear, and succeeds only once no store's files have anything of the tenant's.
  absl::StatusOr<Removal> ClearTenant(const std::string& tenant, const std::string& model,
                                      GiveUp give_up);
  // Pins all that the sweep names or, past the limit, nothing.
  absl::StatusOr<Sweep> Pin(Sweep sweep);
  Sweep Unpin(Sweep sweep);
  absl::StatusOr<Removal> SetLimits(std::optional<Bytes> ssd, std::optional<Bytes> min_free,
                                    GiveUp give_up);
  // The same, but the stores shrink in the background. An error means that nothing has changed.
  absl::Status BeginLimits(std::optional<Bytes> ssd, std::optional<Bytes> min_free);
  // `ssd` is the SSD's budget, if that is about to change too.
  absl::Status CheckQuotas(const QuotaChanges& changes, std::optional<Bytes> ssd = std::nullopt);
  // Lets `change` edit the tenant's quota, and makes the tenant a configured one.
  absl::Status ChangeQuota(const std::string& tenant, absl::FunctionRef<void(Quota&)> change);
  // As du counts it, of the stores that are in service.
  Bytes DiskUsage() const;

 private:
  absl::Status AdoptLimits(std::optional<Bytes> ssd, std::optional<Bytes> min_free);
  absl::Status SaveGenerations(GiveUp give_up);
  absl::StatusOr<Removal> RemoveOutdated(const Scope& scope, GiveUp give_up);
  absl::Status AwaitErasure(GiveUp give_up) const;
  Sweep Complete(Sweep sweep);
  absl::StatusOr<Removal> Remove(Sweep sweep, Bytes disk_before, GiveUp give_up);
  std::vector<StoreRunner*> ServingStores() const;
  Bytes FreedSince(Bytes disk_before) const;

  Driver& driver_;
  Mutex mutex_;
  Mutex changing_quota_;
};

}  // namespace kvtier::daemon
