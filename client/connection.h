#pragma once

#include <memory>
#include <thread>
#include <vector>

#include "base/thread_pool.h"
#include "client/session.h"

namespace kvtier::client {

// Keeps the client attached to the daemon, with a new Session after each of the daemon's restarts,
// and runs the client's background work.
//
// Thread-safe.
class Connection : public std::enable_shared_from_this<Connection> {
 public:
  explicit Connection(ClientOptions options);
  // Cancels every call and waits for the background work. Must be called before destruction.
  void Close();

  // Returns the session. If there is none, tries to attach now, which fails at once if no daemon
  // listens.
  absl::StatusOr<std::shared_ptr<Session>> Current(Time deadline);

  // Runs the task on a thread of its own, or not at all after Close.
  void Post(ThreadPool::Task task);
  // Runs the task in the background if there is a session.
  void PostIfAttached(absl::AnyInvocable<void(Session&)> task);

  // Has each later session open the namespace, or register the region, as it starts.
  void Remember(const Namespace& space);
  void Remember(const Region& region);

  // Acquire calls with one request id get the same lease, so they share one state.
  std::shared_ptr<LeaseState> ShareLease(uint64_t id);
  // Forgets the lease's state. With `release`, also releases the lease in the background.
  void DropLease(uint64_t id, bool release);
  // Waits for the releases that run in the background. An Acquire with a known request id gets the
  // same lease again, which a late release would then end.
  void AwaitReleases(Time deadline);

 private:
  void KeepAttached();
  bool BeginAttempt();
  void EndAttempt(absl::StatusOr<std::shared_ptr<Session>> result);
  void Reintroduce(Session& session);

  const ClientOptions options_;
  const std::shared_ptr<Canceller> closer_ = std::make_shared<Canceller>();

  Mutex mutex_;
  Condition changed_;
  absl::StatusOr<std::shared_ptr<Session>> session_ ABSL_GUARDED_BY(mutex_);
  bool closed_ ABSL_GUARDED_BY(mutex_) = false;
  bool attempt_wanted_ ABSL_GUARDED_BY(mutex_) = true;
  std::optional<Time> attempt_began_ ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_set<uint64_t> releasing_ ABSL_GUARDED_BY(mutex_);
  uint64_t attempts_ended_ ABSL_GUARDED_BY(mutex_) = 0;
  std::vector<std::weak_ptr<NamespaceState>> namespaces_ ABSL_GUARDED_BY(mutex_);
  std::vector<std::weak_ptr<RegionState>> regions_ ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_map<uint64_t, std::weak_ptr<LeaseState>> leases_ ABSL_GUARDED_BY(mutex_);

  ThreadPool tasks_;
  std::thread attacher_;
};

// A miss has nothing to load.
inline absl::Status CheckIsHit(const Lease& lease) {
  if (lease.is_hit()) return absl::OkStatus();
  return lease.status().ok()
             ? absl::NotFoundError("the lease is a miss, so there is nothing to load")
             : lease.status();
}

// Shared by the copies of an acquired Lease. The last copy releases the lease in the background.
struct LeaseState {
  ~LeaseState() { connection->DropLease(id, !released); }

  const std::shared_ptr<Connection> connection;
  const uint64_t id;
  std::atomic<bool> released = false;
};

}  // namespace kvtier::client
