#pragma once

#include <atomic>
#include <optional>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "base/mutex.h"
#include "daemon/cache/sizing_facts.h"
#include "kvtier/keys.h"
#include "storage/ssd/index_records.h"

namespace kvtier::daemon {

// Turns live requests into a trace. Each key becomes the next unused number, so a trace shows how
// long the requests are and which share a prefix, and nothing of their content.
//
// Thread-safe.
class Recorder {
 public:
  // These limits bound the recorder's memory. A recording ends when it exceeds either.
  static constexpr size_t kMostKeys = 1 << 22;
  static constexpr size_t kMostUnsentIds = 1 << 21;

  struct Request {
    Duration time;
    uint64_t space;  // Numbers the recording's namespaces.
    PositionSize position;
    std::optional<PrefillCurve> prefill;
    Tokens input;
    std::vector<uint64_t> ids;  // The tail has an id of its own, as in Mooncake's traces.
  };

  struct Batch {
    std::vector<Request> requests;
    Tokens tokens_per_segment;
    uint64_t left_out = 0;  // Requests skipped because their tokens per segment differ.
    absl::Status end;       // OK, or the reason why the recording has ended.
  };

  // Records the requests for `model`, or for every model if it is empty. One recording at a time.
  absl::Status Start(std::string model, Time now);
  // Returns the requests recorded since the last call. Only valid between Start and Stop.
  Batch Take();
  void Stop();

  bool is_on() const { return on_; }
  void Note(const NamespaceRecord& space, const SizingFacts& facts, KeySpan keys, Tokens tail,
            Time now);

 private:
  struct Recording {
    void Add(const SizingFacts& facts, KeySpan keys, Tokens tail, Time now);

    std::string model;
    Time start;
    Time latest = start;
    absl::flat_hash_map<uint64_t, uint64_t> spaces;
    absl::flat_hash_map<uint64_t, uint64_t> ids;
    std::vector<uint32_t> parents;  // By id. A root is its own parent.
    Batch batch;
    size_t unsent_ids = 0;
  };

  std::atomic<bool> on_ = false;
  Mutex mutex_;
  std::optional<Recording> recording_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace kvtier::daemon
