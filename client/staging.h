#pragma once

#include <map>
#include <memory>

#include "base/mutex.h"
#include "kvtier/client.h"

namespace kvtier::client {

// Segments go through staging in batches of this size, or alone if they are larger.
inline constexpr Bytes kStagingBatch = MiB(32);

// Lends out staging areas: regions of the client's own, for transfers of memory that the daemon
// must not touch. The daemon copies to or from an area, and the client copies the rest of the way.
// After a timeout the daemon may still write into an area, so the caller drops it instead of giving
// it back.
//
// Thread-safe.
class Staging {
 public:
  struct Area {
    SharedMemory memory;
    Region region;
  };

  explicit Staging(std::shared_ptr<Connection> connection) : connection_(std::move(connection)) {}

  absl::StatusOr<Area> Take(Bytes size);
  void GiveBack(Area area);

 private:
  const std::shared_ptr<Connection> connection_;
  Mutex mutex_;
  std::multimap<Bytes, Area> idle_ ABSL_GUARDED_BY(mutex_);  // By size.
};

}  // namespace kvtier::client
