#pragma once

#include <cstdint>
#include <initializer_list>

#include "kvtier/units.h"

namespace kvtier {

// Totals since start-up.
struct SsdActivity {
  // Adds another store's.
  void Add(const SsdActivity& other) {
    if (committing == 0 || (other.committing > 0 && other.committing_since < committing_since))
      committing_since = other.committing_since;
    for (const auto count :
         {&SsdActivity::reads, &SsdActivity::writes, &SsdActivity::syncs, &SsdActivity::allocations,
          &SsdActivity::commits, &SsdActivity::committing})
      this->*count += other.*count;
    busy += other.busy;
    index_files += other.index_files;
  }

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
