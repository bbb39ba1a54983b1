// Asynchronous loads into regions.
#include "base/errors.h"
#include "client/connection.h"

namespace kvtier {
namespace client {

struct LoadState {
  void Finish(LoadResult outcome, bool free) {
    const Lock lock(mutex);
    if (outcome.status.ok() && outcome.shortfall == Shortfall::kNone)
      copied_length = outcome.valid_length;
    result = std::move(outcome);
    blocks_free = free;
    changed.NotifyAll();
  }

  void Note(const v1::LayerProgress& progress) {
    const Lock lock(mutex);
    layers = progress;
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

  // Kept while the daemon may record them, and while the caller may wait for them.
  TransferEvents events;
  Canceller canceller;
  std::atomic<uint32_t> copied_length = 0;
  Mutex mutex;
  Condition changed;
  v1::LayerProgress layers ABSL_GUARDED_BY(mutex);
  std::optional<LoadResult> result ABSL_GUARDED_BY(mutex);
  bool blocks_free ABSL_GUARDED_BY(mutex) = false;
};

namespace {

// Only the daemon gives these codes, and only for a load that it never started.
bool WasRefused(const absl::Status& status) {
  return absl::IsInvalidArgument(status) || absl::IsOutOfRange(status) ||
         absl::IsNotFound(status) || absl::IsUnauthenticated(status);
}

absl::StatusOr<LoadResult> Exchange(const Session& session, const v1::LoadRequest& request,
                                    Time deadline, LoadState& state) {
  const std::unique_ptr<Stream> stream =
      session.channel().Open("/kvtier.v1.Cache/Load", deadline, &state.canceller);
  stream->WriteLast(request);
  v1::LoadReply reply;
  while (stream->Read(reply) && !reply.has_result()) {
    if (reply.has_layers()) state.Note(reply.layers());
    if (reply.has_copied_length()) state.copied_length = reply.copied_length();
  }
  const absl::Status status = stream->Finish();
  if (reply.has_result()) return FromProto(reply.result());
  return status.ok() ? NoResult() : status;
}

// Lets go of the lease before there is a result, so that the caller's handle decides when it ends.
void RunLoad(Connection& connection, Lease lease, const std::vector<Placement>& placements,
             const TransferOptions& options, Time deadline, LoadState& state) {
  const LeaseToken token = lease.token();
  const auto failed = [&](const absl::Status& status) {
    lease = {};
    return LoadResult{.valid_length = token.have, .status = status};
  };
  v1::LoadRequest request;
  const auto session = connection.Current(deadline);
  const absl::Status prepared =
      session.ok() ? (*session)->Describe(placements, *request.mutable_placements(), deadline)
                   : session.status();
  if (!prepared.ok()) return state.Finish(failed(prepared), /*free=*/true);
  request.set_worker_token((*session)->token());
  request.set_lease(token.id);
  request.set_shard(options.shard);
  request.set_transfer_id((*session)->NextTransferId());
  request.set_progress(options.progress);
  request.set_after_event(state.events.after_handle());
  for (const auto& event : state.events.layers) request.add_layer_events(event->ipc_handle());

  const absl::StatusOr<LoadResult> result = Exchange(**session, request, deadline, state);
  lease = {};
  const LoadResult outcome = result.ok() ? *result : failed(result.status());
  if (outcome.shortfall == Shortfall::kDeviceError || absl::IsUnavailable(outcome.status)) {
    for (const auto& event : state.events.layers) gpu::RetireEvent(event);
  }
  const bool free = result.ok() || WasRefused(result.status());
  state.Finish(outcome, free);
  if (!free && (*session)->CancelTransfer(request.transfer_id()))
    state.Finish(outcome, /*free=*/true);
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
  absl::StatusOr<client::TransferEvents> events =
      client::TransferEvents::Prepare(placements, options.stream, options.layers);
  if (!events.ok()) {
    state->Finish({.valid_length = lease.token().have, .status = events.status()}, /*free=*/true);
    return PendingLoad(state);
  }
  state->events = *std::move(events);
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
  const auto reached = state_->Await(layer, /*recorded_will_do=*/true);
  if (reached != kRecorded) return reached == kInPlace;
  return state_->events.layers[layer]->HoldBack(static_cast<gpu::cuda::Stream>(stream)).ok() ||
         AwaitLayer(layer);
}

bool PendingLoad::BlocksAreFree(Duration wait) const {
  const Time deadline = client::DeadlineAfter(wait);
  client::LoadState& state = *state_;
  const Lock lock(state.mutex);
  while (!state.blocks_free && state.changed.Wait(state.mutex, deadline)) {
  }
  return state.blocks_free;
}

}  // namespace kvtier
