#pragma once

#include <functional>
#include <string>

#include "absl/container/btree_set.h"
#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/status/status.h"
#include "daemon/bindings.h"
#include "daemon/cache/types.h"
#include "daemon/transfer/regions.h"

namespace kvtier::daemon {

// A worker's running transfers, and the ids that it has cancelled. Not thread-safe.
class WorkerTransfers {
 public:
  // `name` is the worker's own id for the transfer, or zero.
  absl::Status Admit(uint64_t name, Bytes size) const;
  void Add(uint64_t name, TransferId id, Bytes size);
  void Remove(uint64_t name, Bytes size);

  // Refuses the name from now on, in case its call has not arrived yet. Returns the transfer if it
  // is running.
  std::optional<TransferId> Cancel(uint64_t name);

  bool IsRunning(uint64_t name) const { return named_.contains(name); }
  size_t size() const { return size_; }

 private:
  size_t size_ = 0;
  Bytes queued_;
  absl::flat_hash_map<uint64_t, TransferId> named_;
  // Only the highest names are remembered one by one; all up to `cancelled_up_to_` are refused.
  absl::btree_set<uint64_t> cancelled_;
  uint64_t cancelled_up_to_ = 0;
};

// A worker's open streams. When its process exits, a child may keep their socket open, so they have
// to be broken from this side. Thread-safe.
class WorkerStreams {
 public:
  // `interrupt` must outlive it.
  class Entry {
   public:
    Entry(WorkerStreams& streams, const std::function<void()>& interrupt);
    ~Entry();
    Entry(const Entry&) = delete;
    Entry& operator=(const Entry&) = delete;

   private:
    WorkerStreams& streams_;
    const std::function<void()>& interrupt_;
  };

  // Also those that are entered later.
  void InterruptAll();

 private:
  Mutex mutex_;
  bool interrupted_ ABSL_GUARDED_BY(mutex_) = false;
  absl::flat_hash_set<const std::function<void()>*> open_ ABSL_GUARDED_BY(mutex_);
};

struct Worker {
  const WorkerId id;
  const std::string token;
  const std::string name;
  const std::optional<Peer> peer;  // No value if the kernel did not say.
  const bool is_internal = false;  // A part of the daemon, which may use every tenant.
  Regions regions;
  WorkerStreams streams;
  // These are guarded by the driver's lock.
  bool attached = true;
  WorkerTransfers transfers;
  uint64_t drops_told = 0;  // See Driver::TakeDrops.
};

}  // namespace kvtier::daemon
