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

// Sets the token. It confirms nothing once `abandoner` has cancelled.
absl::StatusOr<PublishResult> ExchangePublish(const Session& session, v1::PublishBegin begin,
                                              Time deadline, Canceller& abandoner);

// Puts the result of some of a publish's segments into that of all. Gives the outcome that the
// segments after them get instead of being sent, if nothing after this part could be reached.
std::optional<Outcome> Merge(const PublishResult& part, std::span<const size_t> indices,
                             PublishResult& all);

}  // namespace kvtier::client
