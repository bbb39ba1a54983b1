#pragma once

#include <bitset>
#include <vector>

#include "daemon/cache/ssd/store.h"

namespace kvtier::daemon {

// The flushes in progress. A flush waits until the segments that were queued before it are written,
// on whichever store, and then until the stores have committed their rows. A store that is out of
// service fails a flush only if the store has something that is not durable yet. Even a failed
// flush waits for the other stores, so that one bad disk does not cost their writes at a stop.
class Flushes {
 public:
  Flushes(CoreContext& context, Stores& stores) : context_(context), stores_(stores) {}

  // Ends `id` with FlushFinished. `last` is the latest ticket that has been given out.
  void Start(TransferId id, WriteTicket last);
  void Pump();
  // The flushes in progress will fail, and wait no longer for `store`.
  void GiveUp(StoreId store, const absl::Status& cause);

 private:
  struct Flush {
    void GiveUp(StoreId store, const absl::Status& cause) {
      given_up.set(store);
      failure.Update(cause);
    }

    TransferId id;
    WriteTicket last;
    // For each store, its latest change and latest addition at the end of the writes.
    std::vector<std::pair<uint64_t, uint64_t>> changes;
    std::bitset<kMaxStores> given_up;
    absl::Status failure;
  };

  bool IsOver(Flush& flush);

  CoreContext& context_;
  Stores& stores_;
  std::vector<Flush> flushes_;
};

}  // namespace kvtier::daemon
