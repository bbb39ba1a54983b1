#pragma once

#include "daemon/remote/link.h"
#include "daemon/remote/object_store.h"
#include "daemon/transfer/driver.h"

namespace kvtier::daemon {

// Keeps this node's Generations and the store's the same, so that an invalidate or a clear on one
// node holds on all. Every second it reads the store's, and adopts what is higher there. If this
// node knows more, it writes that, which also restores a record that the store has lost.
//
// Neither kind of store has a compare-and-swap that all servers support. So the store holds a set
// of records that are never changed, and its generations are their merger. A node adds a record,
// and then deletes only records that it has merged into that one. Two nodes that raise at once
// therefore lose nothing.
//
// Thread-safe.
class GenerationExchange {
 public:
  // Tries one exchange before it returns.
  GenerationExchange(ObjectStore& store, RemoteLink& link, Driver& driver, std::stop_token stop);
  // The stop must have been requested.
  ~GenerationExchange();

  // On success, the store has all that this node knew at the call, and the other way round.
  absl::Status Exchange();
  // Whether the store's generations have been read since the daemon started.
  bool has_read() const { return has_read_; }

 private:
  absl::Status TryExchange() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  ObjectStore& store_;
  RemoteLink& link_;
  Driver& driver_;
  const std::stop_token stop_;
  std::atomic<bool> has_read_ = false;
  Mutex mutex_;  // Held throughout an exchange.
  std::thread thread_;
};

}  // namespace kvtier::daemon
