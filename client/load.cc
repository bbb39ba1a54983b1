// Asynchronous loads into regions.
#include "base/errors.h"
#include "client/connection.h"
#include "client/staged_transfer.h"

namespace kvtier {
namespace client {

struct LoadState {
  void Finish(LoadResult outcome, bool free) {
    const Lock lock(mutex);
    if (outcome.status.ok() && outcome.shortfall == Shortfall::kNone)
      copied_length = outcome.valid_length;
    if (layers_done) layers_done->Raise(UINT32_MAX);
    result = std::move(outcome);
    blocks_free = free;
    changed.NotifyAll();
  }

  void Note(const v1::LoadReply& reply) {
    if (reply.has_copied_length()) copied_length = reply.copied_length();
    if (!reply.has_layers()) return;
    const Lock lock(mutex);
    layers = reply.layers();
    if (layers_done) layers_done->Raise(layers.complete());
    changed.NotifyAll();
  }

  enum class Layer { kFailed, kRecorded, kInPlace };
  Layer Await(uint32_t layer, bool recorded_will_do) {
    const Lock lock(mutex);
    for (; !result; changed.Wait(mutex)) {
      if (layer < layers.complete()) return Layer::kInPlace;
      if (layer < layers.recorded() && recorded_will_do) return Layer::kRecorded;
    }
    return result->status.ok() && result->shortfall == Shortfall::kNone ? Layer::kInPlace
                                                                        : Layer::kFailed;
  }

  StreamOrder order;
  // What the caller's streams wait for. This process raises it, not the daemon, so that no fault of
  // the daemon's can leave them waiting.
  std::unique_ptr<gpu::Flag> layers_done;
  Canceller canceller;
  std::atomic<uint32_t> copied_length = 0;
  Mutex mutex;
  Condition changed;
  v1::LayerProgress layers ABSL_GUARDED_BY(mutex);
  std::optional<LoadResult> result ABSL_GUARDED_BY(mutex);
  bool blocks_free ABSL_GUARDED_BY(mutex) = false;
  // Set if the client closed before the daemon had acknowledged the cancel. Makes one more attempt.
  std::function<bool(Time deadline)> try_cancel ABSL_GUARDED_BY(mutex);
};

namespace {

absl::Status PrepareLayers(const RegionState& region, uint32_t layers, LoadState& state) {
  if (layers == 0) return absl::OkStatus();
  if (region.device() == nullptr)
    return Invalid("layers is {}, but only device regions load layer by layer", layers);
  if (const size_t planes = region.layout.planes.size(); planes == 0 || planes % layers != 0)
    return Invalid("the region's {} planes do not split evenly into {} layers", planes, layers);
  // Without a flag, AwaitLayer waits on the host.
  if (auto flag = gpu::Flag::Borrow(*region.device(), layers); flag.ok())
    state.layers_done = *std::move(flag);
  return absl::OkStatus();
}

void RunLoad(Connection& connection, Lease lease, const std::vector<Placement>& placements,
             const TransferOptions& options, Time deadline, LoadState& state) {
  const LeaseToken token = lease.token();
  // Lets go of the lease before there is a result, so that the caller's handle decides when it
  // ends.
  const auto finish = [&](const absl::StatusOr<LoadResult>& result, bool free) {
    lease = {};
    state.Finish(result.value_or(LoadResult{.valid_length = token.have, .status = result.status()}),
                 free);
  };
  const auto session = connection.Current(deadline);
  const auto staging = session.ok() ? (*session)->Register(placements, deadline) : session.status();
  if (!staging.ok()) return finish(staging.status(), /*free=*/true);
  v1::LoadRequest request;
  request.set_lease(token.id);
  request.set_shard(options.shard);

  if (*staging) {
    StagedTransfer transfer(**session, **staging, placements, state.order, deadline,
                            state.canceller);
    const auto result =
        transfer.Load(request, [&](uint32_t length) { state.copied_length = length; });
    if (!transfer.AwaitOwnCopies(deadline)) {
      finish(result, /*free=*/false);
      transfer.AwaitOwnCopies(Time::max());
    }
    return finish(result, /*free=*/true);
  }

  Describe(placements, *request.mutable_placements());
  request.set_progress(options.progress);
  request.set_layers(options.layers);
  if (const absl::Status ordered = state.order.PassOn(request, deadline, state.canceller);
      !ordered.ok())
    return finish(ordered, /*free=*/true);
  const LoadEnd end = ExchangeLoad(**session, std::move(request), deadline, state.canceller,
                                   [&](const v1::LoadReply& reply) { state.Note(reply); });
  finish(end.result, end.open_transfer == 0);
  if (end.open_transfer == 0) return;
  if ((*session)->CancelTransfer(end.open_transfer)) return finish(end.result, /*free=*/true);
  const Lock lock(state.mutex);
  state.try_cancel = [closed = *session, id = end.open_transfer](Time limit) {
    return closed->TryCancelTransfer(id, limit);
  };
  state.changed.NotifyAll();
}

}  // namespace
}  // namespace client

PendingLoad Client::Load(const Lease& lease, std::vector<Placement> placements,
                         const TransferOptions& options) {
  const auto state = std::make_shared<client::LoadState>();
  state->copied_length = lease.token().have;
  if (placements.empty() || !lease.is_hit()) {
    state->Finish({.valid_length = lease.token().have,
                   .status = placements.empty() ? lease.status() : client::CheckIsHit(lease)},
                  /*free=*/true);
    return PendingLoad(state);
  }
  absl::StatusOr<client::StreamOrder> order =
      client::StreamOrder::Begin(placements, options.stream);
  const absl::Status prepared =
      order.ok() ? client::PrepareLayers(*placements.front().region, options.layers, *state)
                 : order.status();
  if (!prepared.ok()) {
    state->Finish({.valid_length = lease.token().have, .status = prepared}, /*free=*/true);
    return PendingLoad(state);
  }
  state->order = *std::move(order);
  connection_->Post([connection = connection_.get(), lease = lease,
                     placements = std::move(placements), options,
                     deadline = client::DeadlineAfter(options.timeout), state]() mutable {
    client::RunLoad(*connection, std::move(lease), placements, options, deadline, *state);
  });
  return PendingLoad(state);
}

PendingLoad& PendingLoad::operator=(PendingLoad&& other) noexcept {
  Cancel();
  state_ = std::move(other.state_);
  return *this;
}

PendingLoad::~PendingLoad() { Cancel(); }

void PendingLoad::Cancel() {
  if (state_ && !Poll()) state_->canceller.Cancel();
}

LoadResult PendingLoad::Wait() const {
  client::LoadState& state = *state_;
  const Lock lock(state.mutex);
  while (!state.result) state.changed.Wait(state.mutex);
  return *state.result;
}

std::optional<LoadResult> PendingLoad::Poll() const {
  client::LoadState& state = *state_;
  const Lock lock(state.mutex);
  return state.result;
}

uint32_t PendingLoad::copied_length() const { return state_->copied_length; }

bool PendingLoad::AwaitLayer(uint32_t layer) const {
  return state_->Await(layer, /*recorded_will_do=*/false) == client::LoadState::Layer::kInPlace;
}

bool PendingLoad::AwaitLayer(uint32_t layer, void* stream) const {
  using enum client::LoadState::Layer;
  const auto reached = state_->Await(layer, /*recorded_will_do=*/state_->layers_done != nullptr);
  if (reached != kRecorded) return reached == kInPlace;
  return state_->layers_done->HoldBack(static_cast<gpu::cuda::Stream>(stream), layer + 1).ok() ||
         AwaitLayer(layer);
}

bool PendingLoad::BlocksAreFree(Duration wait) const {
  const Time deadline = client::DeadlineAfter(wait);
  client::LoadState& state = *state_;
  std::function<bool(Time)> try_cancel;
  {
    const Lock lock(state.mutex);
    while (!state.blocks_free && !state.try_cancel && state.changed.Wait(state.mutex, deadline)) {
    }
    if (state.blocks_free || !state.try_cancel) return state.blocks_free;
    try_cancel = state.try_cancel;
  }
  constexpr std::chrono::milliseconds kShortestAttempt{50};
  while (!try_cancel(std::max(deadline, Clock::now() + kShortestAttempt))) {
    if (Clock::now() >= deadline) return false;
  }
  const Lock lock(state.mutex);
  return state.blocks_free = true;
}

}  // namespace kvtier
