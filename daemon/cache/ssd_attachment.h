#pragma once

#include "absl/container/flat_hash_map.h"
#include "daemon/cache/namespaces.h"
#include "daemon/cache/tiers.h"

namespace kvtier::daemon {

// Takes the SSD's store out from under a running cache, and brings one in. While the tier is
// detached, it is out of service, nothing is queued for it, and every flush fails. Other calls may
// come between any two of these, which go in this order.
class SsdAttachment {
 public:
  SsdAttachment(Tiers& tiers, Namespaces& spaces) : tiers_(tiers), spaces_(spaces) {}

  void Detach(absl::Status why);
  // Forgets a slice of the SSD copies, and returns whether more remain. Every order for the SSD
  // must have been answered.
  bool Forget();

  // The filters take the index's records, and stay valid until EndRecovery.
  RecordFilters BeginRecovery(Bytes addresses, bool can_punch);
  void Outdate(absl::FunctionRef<uint64_t(std::string_view model)> generation_of);
  void EndRecovery();
  // Puts the tier in service, and offers it what only RAM holds.
  void Attach();

 private:
  bool Recover(const SegmentRecord& record);
  bool Adopt(Namespace& space, const SegmentRecord& record);

  Tiers& tiers_;
  Namespaces& spaces_;
  size_t next_to_forget_ = 0;
  absl::flat_hash_map<NamespaceRow, NamespaceRecord> records_;
};

}  // namespace kvtier::daemon
