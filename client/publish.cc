// Asynchronous publishes from regions.
#include <algorithm>

#include "base/errors.h"
#include "client/connection.h"

namespace kvtier {
namespace client {

struct PublishState {
  void Finish(PublishResult outcome) {
    const Lock lock(mutex);
    result = std::move(outcome);
    changed.NotifyAll();
  }

  Canceller abandoner;
  Mutex mutex;
  Condition changed;
  std::optional<PublishResult> result ABSL_GUARDED_BY(mutex);
};

namespace {

absl::StatusOr<PublishResult> RunPublish(Connection& connection, const Namespace& space,
                                         KeySpan keys, const std::vector<Placement>& placements,
                                         uint32_t shard, const TransferEvents& events,
                                         Time deadline, Canceller& abandoner) {
  KVTIER_ASSIGN_OR_RETURN(const auto session, connection.Current(deadline));
  v1::PublishRequest request;
  v1::PublishBegin& begin = *request.mutable_begin();
  KVTIER_RETURN_IF_ERROR(session->Describe(space, keys, *begin.mutable_chain(), deadline));
  KVTIER_RETURN_IF_ERROR(session->Describe(placements, *begin.mutable_placements(), deadline));
  begin.set_worker_token(session->token());
  begin.set_shard(shard);
  begin.set_after_event(events.after_handle());

  const std::unique_ptr<Stream> stream =
      session->channel().Open("/kvtier.v1.Cache/Publish", deadline, &abandoner);
  stream->Write(request);
  request.mutable_confirm();
  v1::PublishReply reply;
  while (stream->Read(reply) && !reply.has_result()) {
    // The copy ended before `staged` was sent, so if the source is held now, it was held
    // throughout.
    if (reply.has_staged() && !abandoner.cancelled()) stream->Write(request);
  }
  const absl::Status status = stream->Finish();
  if (reply.has_result()) return FromProto(reply.result());
  return status.ok() ? NoResult() : status;
}

}  // namespace
}  // namespace client

size_t PublishResult::Count(Outcome outcome) const {
  return std::count(outcomes.begin(), outcomes.end(), outcome);
}

PendingPublish Client::Publish(const Namespace& space, KeySpan keys,
                               std::vector<Placement> placements, const TransferOptions& options) {
  const auto state = std::make_shared<client::PublishState>();
  auto events = placements.empty() ? client::TransferEvents()
                                   : client::TransferEvents::Prepare(placements, options.stream, 0);
  if (placements.empty() || !events.ok()) {
    state->Finish(client::FailedPublish(placements.size(), events.status()));
    return PendingPublish(state);
  }
  connection_->Post([connection = connection_.get(), space,
                     chain = KeyChain{std::string(keys.packed), keys.key_bytes},
                     placements = std::move(placements), shard = options.shard,
                     events = *std::move(events), deadline = client::DeadlineAfter(options.timeout),
                     state] {
    auto result = client::RunPublish(*connection, space, chain, placements, shard, events, deadline,
                                     state->abandoner);
    state->Finish(result.ok() ? *std::move(result)
                              : client::FailedPublish(placements.size(), result.status()));
  });
  return PendingPublish(state);
}

PendingPublish& PendingPublish::operator=(PendingPublish&& other) noexcept {
  Abandon();
  state_ = std::move(other.state_);
  return *this;
}

PendingPublish::~PendingPublish() { Abandon(); }

void PendingPublish::Abandon() {
  if (state_) state_->abandoner.Cancel();
}

PublishResult PendingPublish::Wait() const {
  client::PublishState& state = *state_;
  const Lock lock(state.mutex);
  while (!state.result) state.changed.Wait(state.mutex);
  return *state.result;
}

std::optional<PublishResult> PendingPublish::Poll() const {
  client::PublishState& state = *state_;
  const Lock lock(state.mutex);
  return state.result;
}

}  // namespace kvtier
