#pragma once

#include <deque>
#include <memory>
#include <vector>

#include "daemon/cache/leases.h"
#include "daemon/cache/segment_refs.h"

namespace kvtier::daemon {

// Copies into one GPU's pool what a worker on that GPU has just loaded from RAM. That waits until
// the load is over, so that the two do not share the bus. The lease lives on meanwhile, so a chain
// larger than the pool keeps its head.
class Promotions {
 public:
  Promotions(Tiers& tiers, GpuPoolId pool) : tiers_(tiers), pool_(pool) {}

  // Those that the pool has already count as used.
  void Add(std::shared_ptr<Lease> lease, std::vector<TransferItem> loaded);
  void Done(Segment& segment, bool succeeded);

 private:
  struct Wish {
    std::shared_ptr<Lease> lease;
    std::vector<TransferItem> items;
    uint64_t first_use = 0;
    size_t next = 0;
  };

  void Pump();
  bool Start(Segment& segment, uint64_t moment);

  Tiers& tiers_;
  const GpuPoolId pool_;
  std::deque<Wish> wishes_;
  size_t running_ = 0;
  Bytes running_bytes_;
};

}  // namespace kvtier::daemon
