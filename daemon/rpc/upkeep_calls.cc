// The Admin calls that remove, pin and limit.
#include "base/errors.h"
#include "base/limits.h"
#include "base/size_text.h"
#include "base/text.h"
#include "daemon/rpc/admin_calls.h"
#include "daemon/transfer/ssd_shares.h"

namespace kvtier::daemon {
namespace {

absl::Status Describe(std::string_view what, const absl::StatusOr<Upkeep::Removal>& removal,
                      v1::Removal& out) {
  KVTIER_RETURN_IF_ERROR(removal.status());
  const Sweep& sweep = removal->sweep;
  out.set_segments(sweep.segments);
  out.set_gpu_freed_bytes(sweep.freed[Tier::kGpu].count());
  out.set_ram_freed_bytes(sweep.freed[Tier::kRam].count());
  out.set_ssd_freed_bytes(sweep.freed[Tier::kSsd].count());
  out.set_disk_freed_bytes(removal->disk_freed.count());
  out.set_spared_bytes(sweep.spared_bytes.count());
  Log(Level::kInfo, "{}{}: {} segments removed, {} of disk given back", what,
      sweep.model.empty() ? "" : " of " + Quoted(sweep.model), sweep.segments,
      FormatSize(removal->disk_freed));
  return absl::OkStatus();
}

absl::StatusOr<Sweep> SweepOf(const v1::PinRequest& request) {
  if (request.key().size() > kMaxKeyBytes)
    return Invalid("key has {} bytes; the limit is {}", request.key().size(), kMaxKeyBytes);
  return Sweep{.model = request.model(), .key = request.key()};
}

absl::Status Describe(const Call& call, const Sweep& sweep, v1::PinReply& out) {
  out.set_segments(sweep.segments);
  out.set_bytes(sweep.bytes.count());
  out.set_pinned_bytes(call.driver.CacheNow().pinned.count());
  return Within("the pins have changed, but not durably yet",
                call.driver.Flush(call.is_cancelled, /*queued_only=*/true));
}

}  // namespace

absl::Status Serve(const Call& call, Upkeep& upkeep, const v1::PruneRequest& request,
                   v1::Removal& reply) {
  Sweep sweep{.model = request.model()};
  if (request.has_to_bytes() && request.model().empty()) {
    sweep.chore = Chore::kEvictDown;
    sweep.down_to = Bytes(request.to_bytes());
  } else if (request.has_idle_seconds()) {
    sweep.idle = std::chrono::seconds(request.idle_seconds());
  } else {
    return Invalid("give idle_seconds, or to_bytes and no model");
  }
  return Describe("prune", upkeep.Prune(std::move(sweep), call.is_cancelled), reply);
}

absl::Status Serve(const Call& call, Upkeep& upkeep, const v1::ClearRequest& request,
                   v1::Removal& reply) {
  return Describe("clear", upkeep.RaiseGeneration(request.model(), kOneClear, call.is_cancelled),
                  reply);
}

absl::Status Serve(const Call& call, Upkeep& upkeep, const v1::InvalidateRequest& request,
                   v1::Removal& reply) {
  if (request.model().empty()) return Invalid("model is empty; name the one whose weights changed");
  return Describe("invalidation",
                  upkeep.RaiseGeneration(request.model(), kOneInvalidation, call.is_cancelled),
                  reply);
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
  const auto given = [](bool has, uint64_t size) {
    return has ? std::optional(Bytes(size)) : std::nullopt;
  };
  const auto removal = upkeep.SetLimits(
      given(request.has_ssd_bytes(), request.ssd_bytes()),
      given(request.has_min_free_bytes(), request.min_free_bytes()), call.is_cancelled);
  KVTIER_RETURN_IF_ERROR(request.has_ssd_bytes()
                             ? Describe("new SSD budget", removal, *reply.mutable_removal())
                             : removal.status());
  reply.set_ssd_bytes(call.driver.shares()->total().count());
  reply.set_min_free_bytes(call.driver.shares()->min_free().count());
  reply.set_disk_bytes(upkeep.DiskUsage().count());
  return absl::OkStatus();
}

}  // namespace kvtier::daemon
