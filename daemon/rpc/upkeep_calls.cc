// The Admin calls that remove, pin and limit.
#include "base/errors.h"
#include "base/limits.h"
#include "base/size_text.h"
#include "base/text.h"
#include "daemon/rpc/admin_calls.h"
#include "daemon/transfer/ssd_shares.h"

namespace kvtier::daemon {
namespace {

Scope ScopeOf(const auto& request) {
  return {request.model(), request.has_tenant() ? std::optional(request.tenant()) : std::nullopt};
}

// Any other tenant's name may be a secret.
std::string ForLog(Driver& driver, const Scope& scope) {
  std::string text = scope.model.empty() ? "" : " of " + Quoted(scope.model);
  if (!scope.tenant) return text;
  if (scope.tenant->empty()) return text + " for the default tenant";
  bool configured = false;
  driver.Run([&](Cache& cache) { configured = cache.quotas().contains(*scope.tenant); });
  return text + (configured ? " for tenant " + Quoted(*scope.tenant)
                            : " for a tenant that is not configured");
}

absl::Status Describe(const Call& call, std::string_view what,
                      const absl::StatusOr<Upkeep::Removal>& removal, v1::Removal& out) {
  KVTIER_RETURN_IF_ERROR(removal.status());
  const Sweep& sweep = removal->sweep;
  out.set_segments(sweep.segments);
  out.set_gpu_freed_bytes(sweep.freed[Tier::kGpu].count());
  out.set_ram_freed_bytes(sweep.freed[Tier::kRam].count());
  out.set_ssd_freed_bytes(sweep.freed[Tier::kSsd].count());
  out.set_disk_freed_bytes(removal->disk_freed.count());
  out.set_spared_bytes(sweep.spared_bytes.count());
  Log(Level::kInfo, "{}{}: {} segments removed, {} of disk given back", what,
      ForLog(call.driver, sweep.scope), sweep.segments, FormatSize(removal->disk_freed));
  return absl::OkStatus();
}

// With a shared store, a raise is for every node.
absl::Status RaiseEverywhere(const Call& call, const Scope& scope,
                             absl::FunctionRef<absl::Status()> raise_here) {
  if (call.remote == nullptr) return raise_here();
  call.remote->BeforeRaise();
  // The raise has taken effect even if this node's disks have failed to follow.
  Problems problems = {raise_here()};
  problems.push_back(call.remote->AfterRaise(scope, call.is_cancelled));
  std::erase(problems, absl::OkStatus());
  return Combined(problems);
}

absl::StatusOr<Sweep> SweepOf(const v1::PinRequest& request) {
  if (request.key().size() > kMaxKeyBytes)
    return Invalid("key has {} bytes; the limit is {}", request.key().size(), kMaxKeyBytes);
  return Sweep{.scope = ScopeOf(request), .key = request.key()};
}

absl::Status Describe(const Call& call, const Sweep& sweep, v1::PinReply& out) {
  out.set_segments(sweep.segments);
  out.set_bytes(sweep.bytes.count());
  out.set_pinned_bytes(call.driver.CacheNow().pinned.count());
  return Within("the pins have changed, but not durably yet",
                call.driver.Flush(call.is_cancelled, /*queued_only=*/true));
}

absl::Status SetTenantLimits(Driver& driver, Upkeep& upkeep, const v1::TenantLimits& limits,
                             v1::TenantRow& out) {
  const auto limit_of = [](uint64_t bytes) {
    return bytes == UINT64_MAX ? std::nullopt : std::optional(Bytes(bytes));
  };
  const auto change = [&](Quota& quota) {
    if (limits.has_weight()) quota.weight = limits.weight();
    if (limits.has_ram_reserve_bytes()) quota.ram.reserve = Bytes(limits.ram_reserve_bytes());
    if (limits.has_ssd_reserve_bytes()) quota.ssd.reserve = Bytes(limits.ssd_reserve_bytes());
    if (limits.has_ram_limit_bytes()) quota.ram.limit = limit_of(limits.ram_limit_bytes());
    if (limits.has_ssd_limit_bytes()) quota.ssd.limit = limit_of(limits.ssd_limit_bytes());
  };
  if (limits.has_weight() || limits.has_ram_reserve_bytes() || limits.has_ssd_reserve_bytes() ||
      limits.has_ram_limit_bytes() || limits.has_ssd_limit_bytes()) {
    KVTIER_RETURN_IF_ERROR(upkeep.ChangeQuota(limits.name(), change));
    Log(Level::kInfo, "new limits{}", ForLog(driver, {.tenant = limits.name()}));
  }
  std::vector<TenantStatus> tenants;
  driver.Run([&](Cache& cache) { tenants = cache.ListTenants(); });
  const auto found = std::ranges::find(tenants, limits.name(), &TenantStatus::name);
  daemon::Describe(found == tenants.end() ? TenantStatus{limits.name()} : *found,
                   *driver.bindings(), out);
  return absl::OkStatus();
}

}  // namespace

absl::Status Serve(const Call& call, Upkeep& upkeep, const v1::PruneRequest& request,
                   v1::Removal& reply) {
  Sweep sweep{.scope = ScopeOf(request)};
  if (request.has_to_bytes() && request.model().empty()) {
    sweep.chore = Chore::kEvictDown;
    sweep.down_to = Bytes(request.to_bytes());
  } else if (request.has_idle_seconds()) {
    sweep.idle = std::chrono::seconds(request.idle_seconds());
  } else {
    return Invalid("give idle_seconds, or to_bytes and no model");
  }
  return Describe(call, "prune", upkeep.Prune(std::move(sweep), call.is_cancelled), reply);
}

absl::Status Serve(const Call& call, Upkeep& upkeep, const v1::ClearRequest& request,
                   v1::Removal& reply) {
  return RaiseEverywhere(call, ScopeOf(request), [&] {
    return Describe(call, "clear",
                    request.has_tenant()
                        ? upkeep.ClearTenant(request.tenant(), request.model(), call.is_cancelled)
                        : upkeep.RaiseGeneration(request.model(), kOneClear, call.is_cancelled),
                    reply);
  });
}

absl::Status Serve(const Call& call, Upkeep& upkeep, const v1::InvalidateRequest& request,
                   v1::Removal& reply) {
  if (request.model().empty()) return Invalid("model is empty; name the one whose weights changed");
  return RaiseEverywhere(call, {request.model()}, [&] {
    return Describe(call, "invalidation",
                    upkeep.RaiseGeneration(request.model(), kOneInvalidation, call.is_cancelled),
                    reply);
  });
}

absl::Status Serve(const Call& call, Upkeep& upkeep, const v1::PinRequest& request,
                   v1::PinReply& reply) {
  KVTIER_ASSIGN_OR_RETURN(const Sweep wanted, SweepOf(request));
  KVTIER_ASSIGN_OR_RETURN(const Sweep done,
                          request.unpin() ? upkeep.Unpin(wanted) : upkeep.Pin(wanted));
  return Describe(call, done, reply);
}

absl::Status Serve(const Call& call, Upkeep& upkeep, const v1::SetLimitsRequest& request,
                   v1::LimitsReply& reply) {
  if (request.has_tenant()) {
    if (request.has_ssd_bytes() || request.has_min_free_bytes())
      return Invalid(
          "ssd_bytes and min_free_bytes are the whole daemon's; set them without a tenant");
    return SetTenantLimits(call.driver, upkeep, request.tenant(), *reply.mutable_tenant());
  }
  const auto given = [](bool has, uint64_t size) {
    return has ? std::optional(Bytes(size)) : std::nullopt;
  };
  const auto removal = upkeep.SetLimits(
      given(request.has_ssd_bytes(), request.ssd_bytes()),
      given(request.has_min_free_bytes(), request.min_free_bytes()), call.is_cancelled);
  KVTIER_RETURN_IF_ERROR(request.has_ssd_bytes()
                             ? Describe(call, "new SSD budget", removal, *reply.mutable_removal())
                             : removal.status());
  reply.set_ssd_bytes(call.driver.shares()->total().count());
  reply.set_min_free_bytes(call.driver.shares()->min_free().count());
  reply.set_disk_bytes(upkeep.DiskUsage().count());
  return absl::OkStatus();
}

}  // namespace kvtier::daemon
