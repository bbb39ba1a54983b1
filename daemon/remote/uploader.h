#pragma once

#include <deque>

#include "absl/container/flat_hash_set.h"
#include "base/thread_pool.h"
#include "daemon/remote/link.h"
#include "daemon/remote/local_cache.h"
#include "daemon/remote/object_store.h"
#include "daemon/transfer/fault_log.h"

namespace kvtier::daemon {

// Sees to it that the store has what the local cache has of a prompt. It goes over the whole
// prompt, since a segment is of no use without those before it, which the store may have dropped.
// The queue holds only keys: a segment stays in the cache, which may evict it before its turn.
//
// Thread-safe.
class Uploader {
 public:
  // A hit is offered so that the store renews what is in use, and regains what it has lost.
  enum class Occasion : uint8_t { kPublish, kHit };

  Uploader(const RemoteConfig& config, ObjectStore& store, RemoteLink& link, LocalCache& local);
  // The store's calls must have been stopped.
  ~Uploader();

  // Never waits. A full queue drops its oldest prompt.
  void Offer(SharedPrompt prompt, Occasion occasion);
  // Returns once nothing is pending, the store is out of use, or the deadline has passed.
  void AwaitIdle(Time deadline);
  size_t pending() const;

 private:
  struct Batch;

  void Run(const std::stop_token& stop);
  void GiveUp(Batch& batch);
  absl::Status Share(const std::shared_ptr<Batch>& batch, const std::stop_token& stop);
  absl::Status ShareSome(const std::shared_ptr<Batch>& batch, std::span<const SegmentPlace> places,
                         const std::stop_token& stop);
  // Waits for the rate limit and for a free connection. False on a stop.
  bool AwaitTurn(const std::string& name, Bytes size, const std::stop_token& stop);
  absl::Status Upload(const Batch& batch, SegmentPlace place, const std::string& name);
  size_t Pending() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const RemoteConfig config_;
  const size_t most_sending_ = (config_.connections + 1) / 2;
  ObjectStore& store_;
  RemoteLink& link_;
  LocalCache& local_;
  FaultLog faults_;
  Time next_turn_;  // Only `thread_` uses it.
  mutable Mutex mutex_;
  Condition changed_;
  std::deque<SharedPrompt> queue_ ABSL_GUARDED_BY(mutex_);
  Bytes queued_keys_ ABSL_GUARDED_BY(mutex_);
  bool is_sharing_ ABSL_GUARDED_BY(mutex_) = false;
  absl::flat_hash_set<std::string> sending_ ABSL_GUARDED_BY(mutex_);  // The objects' names.
  ThreadPool senders_{"kvtier-upload", most_sending_};
  std::jthread thread_;
};

}  // namespace kvtier::daemon
