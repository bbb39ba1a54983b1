#include "daemon/rpc/calls.h"

#include <atomic>

#include "base/errors.h"
#include "base/limits.h"
#include "gpu/flags.h"
#include "proto/convert.h"

namespace kvtier::daemon {
namespace {

// gRPC's synchronous API has no way to wait for a cancellation.
constexpr std::chrono::milliseconds kCancellationPoll{50};

constexpr std::chrono::microseconds kShortestFlagPoll{20};
constexpr std::chrono::milliseconds kLongestFlagPoll{2};

absl::Status CheckStillWanted(const Call& call) {
  if (Clock::now() >= call.deadline) return absl::DeadlineExceededError("the deadline has passed");
  return call.is_cancelled() ? absl::CancelledError("the call was cancelled") : absl::OkStatus();
}

absl::Status AddPlacement(const Worker& worker, const v1::Placement& placement,
                          ResolvedPlacements& out) {
  KVTIER_ASSIGN_OR_RETURN(std::shared_ptr<const Region> region,
                          worker.regions.Find(RegionId{placement.region()}));
  if (!out.placements.empty() && region->port != out.placements.front().region->port)
    return Invalid("a call's regions must all be in host memory or all on one GPU");
  Footprint footprint = FromProto(placement);
  KVTIER_ASSIGN_OR_RETURN(const Bytes size, region->geometry.Measure(footprint));
  out.segments.push_back({placement.position(), placement.group(), size});
  out.placements.push_back({std::move(region), std::move(footprint)});
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::shared_ptr<Worker>> WorkerOf(const Call& call, std::string_view token) {
  KVTIER_RETURN_IF_ERROR(call.driver.CheckCaller(token, call.peer));
  return call.driver.FindWorker(token);
}

absl::Status ArenaViewIsOff() {
  return absl::PermissionDeniedError("the daemon runs without --arena-view; use Load or Read");
}

absl::Status GpuPoolIsNotShared() {
  return absl::PermissionDeniedError("the daemon runs without --share-gpu-pool; use Load");
}

absl::Status EventsAreRefused() {
  return Invalid("after_event: CUDA IPC events are not taken; upgrade the client, or use a Flag");
}

absl::StatusOr<Digest> NamespaceIdOf(const std::string& id) {
  Digest digest{};
  if (id.size() != digest.size()) {
    return Error(Code::kNotFound,
                 "namespace_id is unknown: it has {} bytes, and one from OpenNamespace has {}",
                 id.size(), digest.size());
  }
  std::copy(id.begin(), id.end(), digest.begin());
  return digest;
}

absl::StatusOr<ChainRef> ChainOf(const v1::Chain& chain) {
  KVTIER_ASSIGN_OR_RETURN(const Digest space, NamespaceIdOf(chain.namespace_id()));
  return ChainRef{space,
                  {chain.keys(), chain.key_bytes()},
                  chain.has_generation() ? std::optional(chain.generation()) : std::nullopt};
}

Bytes SizeOf(const std::vector<SegmentRef>& segments) {
  Bytes total;
  for (const SegmentRef& segment : segments) total += std::min(segment.size, kMaxSegmentBytes);
  return total;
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
    KVTIER_RETURN_IF_ERROR(CheckStillWanted(call));
  }
}

absl::Status AwaitFlag(const Call& call, const Worker& worker, const ResolvedPlacements& resolved,
                       const v1::Flag& flag, absl::FunctionRef<void()> meanwhile) {
  if (resolved.placements.empty()) return absl::OkStatus();
  const Mapping& flags = resolved.placements.front().region->flags;
  const uint64_t words = flags.size().count() / sizeof(uint32_t);
  if (flag.word() >= words) {
    return Error(Code::kOutOfRange, "after.word is {}, but the region's flags_memfd has {} words",
                 flag.word(), words);
  }
  const std::atomic_ref word(reinterpret_cast<uint32_t*>(flags.data())[flag.word()]);
  const Time start = Clock::now();
  for (Time next_look = start; !gpu::HasReached(word, flag.value());) {
    const Time now = Clock::now();
    if (now >= next_look) {
      next_look = now + kLongestFlagPoll;
      KVTIER_RETURN_IF_ERROR(CheckStillWanted(call));
      KVTIER_RETURN_IF_ERROR(call.driver.FindWorker(worker.token).status());
      meanwhile();
    }
    // Adds at most a twentieth to the wait.
    std::this_thread::sleep_for(
        std::clamp<Duration>((now - start) / 20, kShortestFlagPoll, kLongestFlagPoll));
  }
  return absl::OkStatus();
}

}  // namespace kvtier::daemon
