#pragma once

#include <vector>

#include "base/thread_pool.h"
#include "daemon/cache/orders.h"
#include "daemon/transfer/region.h"
#include "storage/arena.h"

namespace kvtier::daemon {

// Copies a batch of segments between the arena and host regions, in slices that the pool's threads
// share. `done` runs on one of them. `placements` must stay as they are until then.
void CopyOnHost(ThreadPool& pool, const Arena& arena, const std::vector<Placement>& placements,
                CopySegments order, absl::AnyInvocable<void(const Timings&)> done);

}  // namespace kvtier::daemon
