#pragma once

#include <list>

#include "base/thread_pool.h"
#include "daemon/remote/link.h"
#include "daemon/remote/local_cache.h"
#include "daemon/remote/object_store.h"

namespace kvtier::daemon {

// Fetches what a lookup has missed into the local cache. A fetch runs on the fetcher's own threads
// and goes on when its lookup stops waiting, so the next lookup finds its result.
//
// Thread-safe.
class Fetcher {
 public:
  struct Lookup {
    SharedPrompt prompt;
    uint32_t have = 0;  // The positions that the engine has.
    uint32_t hit = 0;   // The local hit's length, which is less than the prompt's.
    Time began;
    Time deadline;
  };

  Fetcher(const RemoteConfig& config, ObjectStore& store, RemoteLink& link, LocalCache& local);
  // The store's calls must have been stopped.
  ~Fetcher();

  // Returns when the fetch has ended, or waiting for it no longer pays. Returns true if it has
  // waited for another lookup's fetch instead, after which there may be more to fetch.
  bool Fetch(Lookup lookup);
  size_t running() const;

 private:
  struct Job;

  bool Await(const Job& job, uint32_t until, Time began, Time deadline, bool has_useful_hit)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Begin(const std::shared_ptr<Job>& job);
  absl::StatusOr<std::vector<SegmentPlace>> Plan(Job& job);
  // Fetches the job's next object, and posts itself again, so that jobs take turns.
  void Step(const std::shared_ptr<Job>& job);
  absl::Status Decide(const std::shared_ptr<Job>& job, Bytes first_size);
  absl::Status FetchObject(const std::shared_ptr<Job>& job, size_t index);

  const RemoteConfig config_;
  ObjectStore& store_;
  RemoteLink& link_;
  LocalCache& local_;
  mutable Mutex mutex_;
  Condition progress_;
  std::list<std::shared_ptr<Job>> jobs_ ABSL_GUARDED_BY(mutex_);
  // A job's first object has threads of its own, so that a miss is known soon behind long fetches.
  ThreadPool first_objects_;
  ThreadPool other_objects_;
};

}  // namespace kvtier::daemon
