#pragma once

#include <memory>
#include <vector>

#include "base/mutex.h"

namespace kvtier::daemon {

// Keeps connections open between calls. It never has more than were once in use at the same time.
//
// Thread-safe.
template <typename Connection>
class IdlePool {
 public:
  // The one that was used last, or null.
  std::unique_ptr<Connection> Take() {
    const Lock lock(mutex_);
    if (idle_.empty()) return nullptr;
    std::unique_ptr<Connection> connection = std::move(idle_.back());
    idle_.pop_back();
    return connection;
  }

  void Give(std::unique_ptr<Connection> connection) {
    const Lock lock(mutex_);
    idle_.push_back(std::move(connection));
  }

  // When one has timed out, the others may lead to a machine that is gone, too.
  void Clear() {
    while (Take() != nullptr) {
    }
  }

 private:
  Mutex mutex_;
  std::vector<std::unique_ptr<Connection>> idle_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace kvtier::daemon
