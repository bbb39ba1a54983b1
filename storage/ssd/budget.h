#pragma once

#include <cstddef>
#include <vector>

#include "absl/status/statusor.h"
#include "kvtier/units.h"

namespace kvtier {

inline constexpr Bytes kSmallestShare = MiB(4);

// How one store's share of --ssd is divided. The parts and the file system's own blocks add up to
// no more than the share, so `du` stays within it.
struct SsdBudget {
  // `share` is at least kSmallestShare. Equal shares of a tier of several `stores` hold as much
  // together as one store would. `set_aside` is what a damaged index still takes.
  static SsdBudget Divide(Bytes share, size_t stores = 1, Bytes set_aside = {});

  Bytes data;
  Bytes index;
  Bytes records;  // What rows may be charged, which leaves room for the index's other pages.
  Bytes log;
  Bytes total;
};

// Fails if --ssd is too small for that many stores.
absl::Status CheckBudget(Bytes total, size_t stores);

// The least share that holds this much data, and rows that are charged this much.
Bytes ShareThatKeeps(Bytes data, Bytes records, size_t stores);

// Divides `total` as equally as each share's bounds allow. The `least` must fit in it together.
std::vector<Bytes> ShareOut(Bytes total, const std::vector<Bytes>& least,
                            const std::vector<Bytes>& most);

}  // namespace kvtier
