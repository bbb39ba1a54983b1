// Asynchronous publishes from regions.
#include <algorithm>
#include <future>

#include "client/connection.h"
#include "client/staged_transfer.h"

namespace kvtier {
namespace client {

struct PublishState {
  Canceller abandoner;
  std::promise<PublishResult> outcome;
  const std::shared_future<PublishResult> result = outcome.get_future();
};

namespace {

void RunPublish(Connection& connection, const Namespace& space, KeySpan keys,
                const std::vector<Placement>& placements, uint32_t shard, const StreamOrder& order,
                Time deadline, PublishState& state) {
  const auto finish = [&](const absl::StatusOr<PublishResult>& result) {
    state.outcome.set_value(result.ok() ? *result
                                        : FailedPublish(placements.size(), result.status()));
  };
  const auto session = connection.Current(deadline);
  v1::PublishBegin begin;
  begin.set_shard(shard);
  const absl::Status opened =
      session.ok() ? (*session)->Describe(space, keys, *begin.mutable_chain(), deadline)
                   : session.status();
  const auto staging = opened.ok() ? (*session)->Register(placements, deadline) : opened;
  if (!staging.ok()) return finish(staging.status());
  if (*staging) {
    StagedTransfer transfer(**session, **staging, placements, order, deadline, state.abandoner);
    return finish(transfer.Publish(begin));
  }
  Describe(placements, *begin.mutable_placements());
  const absl::Status ordered = order.PassOn(begin, deadline, state.abandoner);
  finish(ordered.ok() ? ExchangePublish(**session, std::move(begin), deadline, state.abandoner)
                      : ordered);
}

}  // namespace
}  // namespace client

size_t PublishResult::Count(Outcome outcome) const {
  return std::count(outcomes.begin(), outcomes.end(), outcome);
}

PendingPublish Client::Publish(const Namespace& space, KeySpan keys,
                               std::vector<Placement> placements, const TransferOptions& options) {
  const auto state = std::make_shared<client::PublishState>();
  auto order = placements.empty() ? client::StreamOrder()
                                  : client::StreamOrder::Begin(placements, options.stream);
  if (placements.empty() || !order.ok()) {
    state->outcome.set_value(client::FailedPublish(placements.size(), order.status()));
    return PendingPublish(state);
  }
  connection_->Post([connection = connection_.get(), space,
                     chain = KeyChain{std::string(keys.packed), keys.key_bytes},
                     placements = std::move(placements), shard = options.shard,
                     order = *std::move(order), deadline = client::DeadlineAfter(options.timeout),
                     state] {
    client::RunPublish(*connection, space, chain, placements, shard, order, deadline, *state);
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

PublishResult PendingPublish::Wait() const { return state_->result.get(); }

std::optional<PublishResult> PendingPublish::Poll() const {
  if (state_->result.wait_for(Duration()) != std::future_status::ready) return std::nullopt;
  return Wait();
}

}  // namespace kvtier
