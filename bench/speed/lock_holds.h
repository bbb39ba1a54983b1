#pragma once

#include <string>

#include "bench/harness/worker.h"

namespace kvtier::bench {

// Puts a daemon through each kind of operation, and returns a table of how long it held its lock.
// The daemon must hold the first `chains` numbered chains of that `length`, on an SSD with a budget
// of `ssd`. It ends up empty.
absl::StatusOr<std::string> MeasureLockHolds(OwnDaemon& daemon, uint64_t chains, size_t length,
                                             Bytes ssd);

}  // namespace kvtier::bench
