// One Load or Publish call, from its first message to its last.
#pragma once

#include <functional>

#include "client/session.h"

namespace kvtier::client {

// The regions must have been registered with the session.
void Describe(const std::vector<Placement>& placements,
              google::protobuf::RepeatedPtrField<v1::Placement>& out);

struct LoadEnd {
  absl::StatusOr<LoadResult> result;
  // Not zero if the daemon may still write, until Session::CancelTransfer with this id returns.
  uint64_t open_transfer = 0;
};

// Sets the request's token and transfer id. `note` gets the messages before the result.
LoadEnd ExchangeLoad(Session& session, v1::LoadRequest request, Time deadline, Canceller& canceller,
                     const std::function<void(const v1::LoadReply&)>& note = nullptr);

// Sets the request's token. Once `abandoner` has cancelled, no more segments are confirmed, so the
// daemon stores none that it reads afterwards.
absl::StatusOr<PublishResult> ExchangePublish(const Session& session, v1::PublishBegin begin,
                                              Time deadline, Canceller& abandoner);

// For a publish that is sent in batches: adds the result of one batch, whose segments have these
// `indices`, to `all`. If the batch left a segment unstored, no lookup could reach the later
// batches. They should then not be sent, and the return value is the outcome to give them.
std::optional<Outcome> Merge(const PublishResult& part, std::span<const size_t> indices,
                             PublishResult& all);

}  // namespace kvtier::client
