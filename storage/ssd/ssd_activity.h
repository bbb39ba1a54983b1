#pragma once

#include <cstdint>

#include "kvtier/units.h"

namespace kvtier {

// Totals since start-up.
struct SsdActivity {
  uint64_t reads = 0;
  uint64_t writes = 0;
  uint64_t syncs = 0;
  uint64_t allocations = 0;
  uint64_t commits = 0;
  Duration busy{};
  uint64_t committing = 0;  // The changes of the commit in progress, and when it began.
  Time committing_since;
  Bytes index_files;  // Their size now.
};

}  // namespace kvtier
