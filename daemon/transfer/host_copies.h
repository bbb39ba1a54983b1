#pragma once

#include <vector>

#include "base/thread_pool.h"
#include "daemon/cache/orders.h"
#include "daemon/transfer/region.h"
#include "storage/arena.h"

namespace kvtier::daemon {

// About 100 microseconds of copying, which is also how long more urgent work waits for a thread.
inline constexpr Bytes kSliceSize = MiB(2);

// Copies a batch of segments between the arena and host regions, in slices that the pool's threads
// share. `done` runs on one of them. `placements` must stay as they are until then.
void CopyOnHost(ThreadPool& pool, const Arena& arena, const std::vector<Placement>& placements,
                CopySegments order, absl::AnyInvocable<void(const Timings&)> done);

}  // namespace kvtier::daemon
