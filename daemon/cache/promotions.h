#pragma once

#include <deque>
#include <memory>
#include <vector>

#include "daemon/cache/leases.h"
#include "daemon/cache/segment_refs.h"

namespace kvtier::daemon {

// Copies into the GPU tier what a worker on its device has just loaded from RAM. That waits until
// the load is over, so that the two do not share the bus. The lease lives on meanwhile, so a chain
// larger than the pool keeps its head.
class Promotions {
 public:
  explicit Promotions(Tiers& tiers) : tiers_(tiers) {}

  void Add(std::shared_ptr<Lease> lease, std::vector<TransferItem> loaded);
  void Done(Segment& segment, bool succeeded);

 private:
  struct Wish {
    std::shared_ptr<Lease> lease;
    std::vector<TransferItem> items;
    size_t next = 0;
  };

  void Pump();
  bool Start(Segment& segment);

  Tiers& tiers_;
  std::deque<Wish> wishes_;
  size_t running_ = 0;
  Bytes running_bytes_;
};

}  // namespace kvtier::daemon
