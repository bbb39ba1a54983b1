#include "daemon/telemetry/recorder.h"

#include "base/errors.h"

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
  auto& [model, start, latest, ids, batch, unsent_ids] = *recording_;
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
    for (size_t i = 0; i < keys.size(); ++i)
      request.ids.push_back(
          ids.try_emplace(absl::HashOf(space.digest, keys[i]), ids.size()).first->second);
  }
}

}  // namespace kvtier::daemon
