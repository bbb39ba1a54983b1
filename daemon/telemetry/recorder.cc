#include "daemon/telemetry/recorder.h"

#include "base/errors.h"
#include "base/limits.h"
#include "policy/types.h"

namespace kvtier::daemon {
namespace {

// The rest of a request takes as much room as this many ids.
constexpr size_t kIdsPerRequest = sizeof(Recorder::Request) / sizeof(uint64_t);

}  // namespace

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

void Recorder::Note(const NamespaceRecord& space, const SizingFacts& facts, KeySpan keys,
                    Tokens tail, Time now) {
  const Lock lock(mutex_);
  if (!recording_ || !recording_->batch.end.ok()) return;
  if (!recording_->model.empty() && recording_->model != space.model) return;
  Batch& batch = recording_->batch;
  if (batch.tokens_per_segment == Tokens(0))
    batch.tokens_per_segment = space.shape.tokens_per_segment;
  if (batch.tokens_per_segment != space.shape.tokens_per_segment) {
    ++batch.left_out;
  } else if (recording_->parents.size() + keys.size() > kMostKeys) {
    batch.end = Error(Code::kResourceExhausted,
                      "the recording has reached {} distinct keys, which is the limit", kMostKeys);
  } else if (recording_->spaces.size() == kMaxNamespaces) {
    batch.end =
        Error(Code::kResourceExhausted,
              "the recording has reached {} namespaces, which is the limit", kMaxNamespaces);
  } else if (recording_->unsent_ids + keys.size() > kMostUnsentIds) {
    batch.end = absl::ResourceExhaustedError("the recording was not read as fast as requests came");
  } else {
    recording_->Add(facts, keys, tail, now);
  }
}

void Recorder::Recording::Add(const SizingFacts& facts, KeySpan keys, Tokens tail, Time now) {
  std::vector<uint64_t> chain;
  const auto next_id = [&] {
    parents.push_back(chain.empty() ? parents.size() : chain.back());
    return parents.size() - 1;
  };
  for (size_t i = 0; i < keys.size(); ++i) {
    const auto [entry, is_new] = ids.try_emplace(HashOfKey(facts.space, keys[i]));
    if (is_new) entry->second = next_id();
    chain.push_back(entry->second);
  }
  // A trace's lines start at the root, though a call may start in mid-chain.
  if (!chain.empty()) {
    std::vector<uint64_t> above;
    for (uint64_t id = chain.front();
         parents[id] != id && above.size() + keys.size() < kMaxKeysPerCall;)
      above.push_back(id = parents[id]);
    chain.insert(chain.begin(), above.rbegin(), above.rend());
  }
  // An engine that keeps its last segment to itself may give a tail of a segment or more.
  const Tokens block = batch.tokens_per_segment;
  const Tokens input = std::min(block * chain.size() + tail, block * kMaxKeysPerCall);
  while (block * chain.size() < input) chain.push_back(next_id());

  unsent_ids += chain.size() + kIdsPerRequest;
  latest = std::max(latest, now);
  batch.requests.push_back({latest - start,
                            spaces.try_emplace(facts.space, spaces.size()).first->second,
                            facts.position, facts.prefill, input, std::move(chain)});
}

}  // namespace kvtier::daemon
