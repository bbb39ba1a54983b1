#include "daemon/rpc/calls.h"

#include "base/errors.h"
#include "proto/convert.h"

namespace kvtier::daemon {
namespace {

// gRPC's synchronous API has no way to wait for a cancellation.
constexpr std::chrono::milliseconds kCancellationPoll{50};

absl::Status AddPlacement(const Worker& worker, const v1::Placement& placement,
                          ResolvedPlacements& out) {
  KVTIER_ASSIGN_OR_RETURN(std::shared_ptr<const Region> region,
                          worker.regions.Find(RegionId{placement.region()}));
  Footprint footprint = FromProto(placement);
  KVTIER_ASSIGN_OR_RETURN(const Bytes size, region->geometry.Measure(footprint));
  out.segments.push_back({placement.position(), placement.group(), size});
  out.placements.push_back({std::move(region), std::move(footprint)});
  return absl::OkStatus();
}

}  // namespace

absl::Status ArenaViewIsOff() {
  return absl::PermissionDeniedError("the daemon runs with --arena-view off; use Load or Read");
}

absl::StatusOr<ChainRef> ChainOf(const v1::Chain& chain) {
  ChainRef ref{.keys = {chain.keys(), chain.key_bytes()}};
  if (chain.namespace_id().size() != ref.space.size()) {
    return Error(
        Code::kNotFound,
        "chain.namespace_id is unknown: it has {} bytes, and one from OpenNamespace has {}",
        chain.namespace_id().size(), ref.space.size());
  }
  std::copy(chain.namespace_id().begin(), chain.namespace_id().end(), ref.space.begin());
  return ref;
}

absl::StatusOr<ResolvedPlacements> Resolve(
    const Worker& worker, const google::protobuf::RepeatedPtrField<v1::Placement>& placements) {
  ResolvedPlacements resolved;
  for (int i = 0; i < placements.size(); ++i) {
    if (const absl::Status status = AddPlacement(worker, placements[i], resolved); !status.ok()) {
      return Within(fmt::format("placements[{}]", i), status);
    }
  }
  return resolved;
}

absl::StatusOr<Transfer::Message> Await(const Call& call, Transfer& transfer) {
  while (true) {
    if (auto message = transfer.Next(std::min(call.deadline, Clock::now() + kCancellationPoll)))
      return *std::move(message);
    if (Clock::now() >= call.deadline)
      return absl::DeadlineExceededError("the deadline has passed");
    if (call.is_cancelled()) return absl::CancelledError("the call was cancelled");
  }
}

}  // namespace kvtier::daemon
