#pragma once

#include <memory>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "daemon/cache/leases.h"
#include "daemon/cache/ram_space.h"

namespace kvtier::daemon {

// Promotes segments from the SSD to RAM. However many loads want a segment, it is read once.
class Reads {
 public:
  Reads(CoreContext& context, Inventory& inventory, SsdTier& ssd, RamSpace& ram)
      : context_(context),
        inventory_(inventory),
        ssd_(ssd),
        ram_(ram),
        reading_(context.config.stores.size()) {}

  // Starts reading a window of the lease's segments from `position` on, as far as RAM has room for
  // them without losing anything.
  void ReadAhead(const std::shared_ptr<Lease>& lease, uint32_t position);

  // Reads a run of segments that ends with this one and that nobody waits for, to learn how fast
  // the SSD is now. RAM keeps only those that it held before.
  void Sample(Segment& segment);

  // Whether the segment's store must finish some reads before Fetch can start this one.
  bool StoreIsBusy(const Segment& segment) const;
  // Starts or joins the read of a leased segment that RAM lacks.
  std::optional<RamSpace::Lack> Fetch(Segment& segment, TransferId load,
                                      RamSpace::Attempts& attempts);

  // Returns the loads that were waiting, some of which may have ended since.
  std::vector<TransferId> Complete(const ReadDone& done);

 private:
  struct Read {
    Tenant* tenant = nullptr;  // A namespace can learn its tenant while a sample is read.
    std::vector<TransferId> waiters;
    std::weak_ptr<Lease> ahead_for;
    bool is_ahead = false;
    bool is_sample = false;
  };

  void ContinueAhead(const std::shared_ptr<Lease>& lease);
  std::optional<RamSpace::Lack> Start(Segment& segment, RamSpace::Purpose purpose,
                                      RamSpace::Attempts& attempts);

  // Reads that hang keep their RAM, so all stores together get half of it. Beyond that, a tenant
  // that reads little may still start some, so that it never waits behind another's whole backlog.
  Bytes MostReading() const { return ram_.capacity() / 2 / reading_.size(); }

  CoreContext& context_;
  Inventory& inventory_;
  SsdTier& ssd_;
  RamSpace& ram_;
  absl::flat_hash_map<SegmentId, Read> reads_;
  std::vector<Bytes> reading_;  // By store.
};

}  // namespace kvtier::daemon
