#pragma once

#include <deque>
#include <memory>
#include <vector>

#include "daemon/cache/gpu_space.h"
#include "daemon/cache/leases.h"
#include "daemon/cache/ram_space.h"
#include "daemon/cache/segment_refs.h"

namespace kvtier::daemon {

// Copies into one GPU's pool what a worker on that GPU has just loaded from RAM. The copying waits
// until the load is over, so that the two do not share the bus. The lease lives on meanwhile, so a
// chain larger than the pool keeps its head.
class Promotions {
 public:
  Promotions(CoreContext& context, Inventory& inventory, RamSpace& ram, GpuSpace& gpu,
             GpuPoolId pool)
      : context_(context), inventory_(inventory), ram_(ram), gpu_(gpu), pool_(pool) {}

  // Segments that the pool has already count as used.
  void Add(std::shared_ptr<Lease> lease, std::vector<TransferItem> loaded);
  void Done(Segment& segment, bool succeeded);

 private:
  // One load's segments, from `next` on.
  struct Wish {
    std::shared_ptr<Lease> lease;
    std::vector<TransferItem> items;
    uint64_t first_use = 0;
    size_t next = 0;
  };

  void Pump();
  bool Start(Segment& segment, uint64_t moment);

  CoreContext& context_;
  Inventory& inventory_;
  RamSpace& ram_;
  GpuSpace& gpu_;
  const GpuPoolId pool_;
  std::deque<Wish> wishes_;
  size_t running_ = 0;
  Bytes running_bytes_;
};

}  // namespace kvtier::daemon
