#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "client/channel.h"
#include "gpu/flags.h"
#include "kvtier/client.h"
#include "kvtier/v1/cache.pb.h"

namespace kvtier::client {

// Polls, so that a stream that hangs costs no more than the deadline.
absl::Status AwaitEvent(const gpu::Event& event, Time deadline, const Canceller& canceller);

// Puts one transfer after the work that the caller's stream has had so far. For host regions it
// does nothing.
class StreamOrder {
 public:
  // Also checks the placements' regions. It queues work on the stream, so it must run on the
  // caller's thread.
  static absl::StatusOr<StreamOrder> Begin(const std::vector<Placement>& placements, void* stream);

  // For copies that this process makes: returns once that work is done.
  absl::Status Await(Time deadline, const Canceller& canceller) const {
    return event_ ? AwaitEvent(*event_, deadline, canceller) : absl::OkStatus();
  }

  // For copies that the daemon makes: names, in the request, a word of shared memory that the
  // stream raises after that work, so that the daemon waits for it. Without such a flag, this call
  // waits.
  template <typename Request>
  absl::Status PassOn(Request& request, Time deadline, const Canceller& canceller) const {
    if (!flag_) return Await(deadline, canceller);
    request.mutable_after()->set_word(flag_->word());
    request.mutable_after()->set_value(flag_->last_value());
    return absl::OkStatus();
  }

 private:
  std::optional<gpu::Event> event_;
  std::unique_ptr<gpu::Flag> flag_;
};

}  // namespace kvtier::client
