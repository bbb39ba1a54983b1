#pragma once

#include <vector>

#include "daemon/cache/ssd/store.h"

namespace kvtier::daemon {

// The flushes in progress. A flush waits until the segments that were queued before it are written,
// on whichever store, and then until the stores have committed their rows. A store that is out of
// service fails a flush only if the store has something that is not durable yet.
class Flushes {
 public:
  Flushes(CoreContext& context, Stores& stores) : context_(context), stores_(stores) {}

  // Ends `id` with FlushFinished. `last` is the latest ticket that has been given out.
  void Start(TransferId id, WriteTicket last);
  void Pump();
  void FailAll(const absl::Status& cause);

 private:
  struct Flush {
    TransferId id;
    WriteTicket last;
    // For each store, its latest change and latest addition at the end of the writes.
    std::vector<std::pair<uint64_t, uint64_t>> changes;
  };

  absl::StatusOr<bool> IsDurable(Flush& flush);
  void Finish(TransferId id, const absl::Status& cause);

  CoreContext& context_;
  Stores& stores_;
  std::vector<Flush> flushes_;
};

}  // namespace kvtier::daemon
