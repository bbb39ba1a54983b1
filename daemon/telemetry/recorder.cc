#include "daemon/telemetry/recorder.h"

#include "base/errors.h"
#include "base/limits.h"
#include "policy/types.h"

namespace kvtier::daemon {

absl::Status Recorder::Start(std::string model, Time now) {
  const Lock lock(mutex_);
  if (on_.exchange(true))
    return absl::FailedPreconditionError("another recording is running; stop it first");
  recording_ = Recording{std::move(model), now};
  return absl::OkStatus();
}

Recorder::Batch Recorder::Take() {
  const Lock lock(mutex_);
  Batch& batch = recording_->batch;
  recording_->unsent_ids = 0;
  return {std::exchange(batch.requests, {}), batch.tokens_per_segment, batch.left_out, batch.end};
}

void Recorder::Stop() {
  const Lock lock(mutex_);
  recording_.reset();
  on_ = false;
}

void Recorder::Note(const NamespaceRecord& space, KeySpan keys, Time now) {
  const Lock lock(mutex_);
  if (!recording_ || !recording_->batch.end.ok()) return;
  auto& [model, start, latest, ids, parents, batch, unsent_ids] = *recording_;
  if (!model.empty() && model != space.model) return;
  if (batch.tokens_per_segment == Tokens(0))
    batch.tokens_per_segment = space.shape.tokens_per_segment;
  if (batch.tokens_per_segment != space.shape.tokens_per_segment) {
    ++batch.left_out;
  } else if (ids.size() + keys.size() > kMostKeys) {
    batch.end = Error(Code::kResourceExhausted,
                      "the recording has reached {} distinct keys, which is the limit", kMostKeys);
  } else if ((unsent_ids += keys.size() + 1) > kMostUnsentIds) {
    batch.end = absl::ResourceExhaustedError("the recording was not read as fast as requests came");
  } else {
    latest = std::max(latest, now);
    Request& request = batch.requests.emplace_back(Request{latest - start});
    for (size_t i = 0; i < keys.size(); ++i) {
      const auto [entry, is_new] =
          ids.try_emplace(HashOfKey(absl::HashOf(space.digest), keys[i]), ids.size());
      if (is_new) parents.push_back(request.ids.empty() ? entry->second : request.ids.back());
      request.ids.push_back(entry->second);
    }
    if (request.ids.empty()) return;
    // A trace's lines start at the root, though a call may start in mid-chain.
    std::vector<uint64_t> above;
    for (uint64_t id = request.ids.front();
         parents[id] != id && above.size() + keys.size() < kMaxKeysPerCall;)
      above.push_back(id = parents[id]);
    request.ids.insert(request.ids.begin(), above.rbegin(), above.rend());
    unsent_ids += above.size();
  }
}

}  // namespace kvtier::daemon
