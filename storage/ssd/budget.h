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
  // `share` is at least kSmallestShare, and is a part of `tier`, the whole of --ssd. The shares of
  // a tier, equal or not, hold as much together as one store would. `set_aside` is what a damaged
  // index still takes.
  static SsdBudget Divide(Bytes share, Bytes tier = {}, Bytes set_aside = {});

  Bytes data;
  Bytes index;
  Bytes records;  // What rows may be charged, which leaves room for the index's other pages.
  Bytes log;
  Bytes total;
};

// Fails if --ssd is too small for that many stores.
absl::Status CheckBudget(Bytes total, size_t stores);

// The least share that holds this much data, and rows that are charged this much.
Bytes ShareThatKeeps(Bytes data, Bytes records, Bytes tier);

// Divides `total` as equally as each share's bounds allow. The `least` must fit in it together.
std::vector<Bytes> ShareOut(Bytes total, const std::vector<Bytes>& least,
                            const std::vector<Bytes>& most);

}  // namespace kvtier
