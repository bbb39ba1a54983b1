#pragma once

#include <memory>
#include <string>
#include <vector>

#include "base/thread_pool.h"
#include "daemon/transfer/gpus.h"

namespace kvtier::daemon {

// One buffer of a Register call, with its descriptors looked up.
struct BufferSource {
  enum class Kind { kMemfd, kCudaIpc, kCudaVmm };
  struct Descriptor {
    std::shared_ptr<const UniqueFd> fd;
    Bytes size;  // Of a VMM chunk.
  };

  Kind kind = Kind::kMemfd;
  std::vector<Descriptor> descriptors;
  std::string device;
  std::string ipc_handle;
  Extent part;  // Of the mapped device memory.
};

// A Register call, likewise.
struct RegionSource {
  std::shared_ptr<void> claim;
  std::vector<BufferSource> buffers;
  Layout layout;
  std::shared_ptr<const UniqueFd> flags;
  std::optional<Region::Path> staging;  // Without the path's name.
};

// Maps regions, and unmaps each on a thread of its own once its last user lets go. That can take
// long, and for device memory it is what gives a dead worker's memory back.
//
// Thread-safe. Must outlive the regions.
class RegionMapper {
 public:
  RegionMapper(Gpus& gpus, const Arena& arena) : gpus_(gpus), arena_(arena) {}

  absl::StatusOr<std::shared_ptr<const Region>> Map(RegionSource source);

 private:
  absl::StatusOr<Bytes> Add(const BufferSource& source, Region& region);

  Gpus& gpus_;
  const Arena& arena_;
  ThreadPool unmapper_{"kvtier-unmap", 1};
};

}  // namespace kvtier::daemon
