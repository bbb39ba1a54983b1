#pragma once

#include <cstddef>

#include "absl/status/statusor.h"
#include "kvtier/units.h"

namespace kvtier {

// With several directories, the data is dealt out to them in pieces of this size.
inline constexpr Bytes kStripeSize = MiB(1);

// How the SSD budget is divided. The parts and the file system's own blocks add up to no more than
// the budget, so `du` stays within it.
struct SsdBudget {
  // `set_aside` is what a damaged index still takes.
  static absl::StatusOr<SsdBudget> Divide(Bytes total, size_t directories, Bytes set_aside = {});

  // What records may be charged, leaving room for the index's schema and inner pages.
  Bytes records() const { return index - index / 32 - KiB(32); }

  Bytes data;
  Bytes index;
  Bytes log;
  Bytes total;
};

// The least budget from which no stored segment is evicted to make room for the index's share.
// `data` is the part of `stored` that lies in data files.
Bytes BudgetThatKeeps(Bytes stored, Bytes data, size_t directories);

}  // namespace kvtier
