#include "client/stream_order.h"

#include <algorithm>
#include <thread>

#include "base/errors.h"
#include "client/region.h"

namespace kvtier::client {
namespace {

constexpr std::chrono::microseconds kShortestPoll{10};
constexpr std::chrono::milliseconds kLongestPoll{2};

absl::Status CheckRegion(const Region& region, const Region& first) {
  if (!region) return Invalid("the region is null; get it from Client::Register");
  if (region->device() != first->device())
    return Invalid("a call's regions must all be in host memory or all on one GPU");
  if (region->device() == nullptr) return absl::OkStatus();
  KVTIER_USE_DEVICE(*region->device());
  if (std::ranges::all_of(region->device_buffers, gpu::IsStillMapped)) return absl::OkStatus();
  return absl::FailedPreconditionError(
      "the region's memory has been unmapped or replaced since Register; unregister it and "
      "register it again");
}

}  // namespace

absl::Status AwaitEvent(const gpu::Event& event, Time deadline, const Canceller& canceller) {
  for (const Time start = Clock::now();;) {
    KVTIER_ASSIGN_OR_RETURN(const bool done, event.IsDone());
    if (done) return absl::OkStatus();
    if (canceller.cancelled()) return absl::CancelledError("the call was cancelled");
    const Time now = Clock::now();
    if (now >= deadline)
      return absl::DeadlineExceededError("the GPU did not get to the transfer by its deadline");
    // Adds at most a twentieth to the wait.
    std::this_thread::sleep_for(
        std::clamp<Duration>((now - start) / 20, kShortestPoll, kLongestPoll));
  }
}

absl::StatusOr<StreamOrder> StreamOrder::Begin(const std::vector<Placement>& placements,
                                               void* stream) {
  const Region& first = placements.front().region;
  absl::flat_hash_set<const RegionState*> checked;
  for (size_t i = 0; i < placements.size(); ++i) {
    if (!checked.insert(placements[i].region.get()).second) continue;
    KVTIER_RETURN_IF_ERROR(
        Within(fmt::format("placements[{}]", i), CheckRegion(placements[i].region, first)));
  }
  StreamOrder order;
  if (first->device() == nullptr) return order;
  const auto handle = static_cast<gpu::cuda::Stream>(stream);
  KVTIER_ASSIGN_OR_RETURN(order.event_, gpu::Event::After(*first->device(), handle));
  if (first->flags_memfd < 0) return order;
  if (auto flag = gpu::Flag::Borrow(*first->device(), 1);
      flag.ok() && (*flag)->RaiseAfter(handle).ok())
    order.flag_ = *std::move(flag);
  return order;
}

}  // namespace kvtier::client
