#pragma once

#include "absl/container/flat_hash_map.h"
#include "daemon/cache/namespaces.h"
#include "daemon/cache/ssd/tier.h"

namespace kvtier::daemon {

// Takes one store out from under a running cache, and brings it in again. A detached store is out
// of service, and nothing is queued for it. The calls go in the order in which they are declared,
// and other calls into the core may come between any two of them.
class StoreAttachment {
 public:
  StoreAttachment(SsdTier& tier, StoreId store, Namespaces& spaces)
      : tier_(tier), inventory_(tier.inventory_), store_(tier.stores_[store]), spaces_(spaces) {}

  void Detach(absl::Status why);
  // Whether every order to the store has been answered.
  bool idle() const { return store_.health.idle(); }
  // Forgets a slice of the store's copies, and returns whether more remain. The store must be idle.
  // Segments that RAM holds too are offered to the other stores.
  bool Forget();

  // The filters take the index's records, and stay valid until EndRecovery.
  RecordFilters BeginRecovery(Bytes addresses, bool can_punch);
  void Outdate(GenerationOf generation_of);
  void EndRecovery();
  // Puts the store in service, and offers the tier what only RAM holds.
  void Attach();

 private:
  bool Recover(const SegmentRecord& record);
  Segment& AddSegment(Namespace& space, const SegmentRecord& record);

  SsdTier& tier_;
  Inventory& inventory_;
  Store& store_;
  Namespaces& spaces_;
  size_t next_to_forget_ = 0;
  absl::flat_hash_map<NamespaceRow, NamespaceRecord> records_;
};

}  // namespace kvtier::daemon
