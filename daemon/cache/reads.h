#pragma once

#include <memory>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "daemon/cache/leases.h"

namespace kvtier::daemon {

// Promotes segments from the SSD to RAM. However many want a segment, it is read once.
class Reads {
 public:
  explicit Reads(Tiers& tiers) : tiers_(tiers) {}

  // Starts reading a window of the lease's segments from `position` on, as far as that is free.
  void ReadAhead(const std::shared_ptr<Lease>& lease, uint32_t position);

  // Reads a run of segments that ends with this one and that nobody waits for, to learn how fast
  // the
  // SSD is now. RAM keeps only those that it held before.
  void Sample(Segment& segment);

  // Starts or joins the read of a leased segment that RAM lacks.
  std::optional<RamSpace::Lack> Fetch(Segment& segment, TransferId load,
                                      RamSpace::Patience& patience);

  // Returns the loads that were waiting, some of which may have ended since.
  std::vector<TransferId> Done(Segment& segment, const absl::Status& status,
                               const Timings& timings);

 private:
  struct Read {
    std::vector<TransferId> waiters;
    std::weak_ptr<Lease> ahead_for;
    bool is_ahead = false;
    bool is_sample = false;
  };

  std::optional<RamSpace::Lack> Start(Segment& segment, RamSpace::Purpose purpose,
                                      RamSpace::Patience& patience);

  Tiers& tiers_;
  absl::flat_hash_map<SegmentId, Read> reads_;
  Bytes reading_;
};

}  // namespace kvtier::daemon
