#pragma once

#include <memory>
#include <vector>

#include "base/mutex.h"
#include "kvtier/client.h"

namespace kvtier::client {

// Segments go through staging in batches of this size, or alone if they are larger.
inline constexpr Bytes kStagingBatch = MiB(32);

// Regions that stand between the daemon and memory that it must not touch. One that the daemon may
// still write into is simply never given back.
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
  std::vector<Area> idle_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace kvtier::client
