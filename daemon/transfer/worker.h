#pragma once

#include <string>

#include "absl/container/btree_set.h"
#include "absl/container/flat_hash_map.h"
#include "absl/status/status.h"
#include "daemon/cache/types.h"
#include "daemon/transfer/regions.h"

namespace kvtier::daemon {

// A worker's running transfers, and the ids that it has cancelled. Not thread-safe.
class WorkerTransfers {
 public:
  // `name` is the worker's own id for the transfer, or zero.
  absl::Status Admit(uint64_t name) const;
  void Add(uint64_t name, TransferId id);
  void Remove(uint64_t name);

  // Refuses the name from now on, in case its call has not arrived yet. Returns the transfer if it
  // is running.
  std::optional<TransferId> Cancel(uint64_t name);

  bool IsRunning(uint64_t name) const { return named_.contains(name); }
  size_t size() const { return size_; }

 private:
  size_t size_ = 0;
  absl::flat_hash_map<uint64_t, TransferId> named_;
  // Only the highest names are remembered one by one; all up to `cancelled_up_to_` are refused.
  absl::btree_set<uint64_t> cancelled_;
  uint64_t cancelled_up_to_ = 0;
};

struct Worker {
  const WorkerId id;
  const std::string token;
  Regions regions;
  // Both are guarded by the driver's lock.
  bool attached = true;
  WorkerTransfers transfers;
};

}  // namespace kvtier::daemon
