#pragma once

#include <vector>

#include "daemon/cache/ssd/store.h"

namespace kvtier::daemon {

// Keeps each row's last use, and what the policy has learned, in the stores' indexes, so that a
// restart does not make hot prompts look cold. A hit writes nothing. Instead, the segments that
// were used are saved together twice a minute and at a flush, so a crash loses 30 seconds of uses
// at most.
class UsageSaver {
 public:
  UsageSaver(CoreContext& context, Inventory& inventory, Stores& stores)
      : context_(context), inventory_(inventory), stores_(stores) {}

  // Begins a round of saving, unless one is under way.
  void Begin();
  // Begins a round if one is due, and saves a few of its segments.
  void Step();
  bool is_saving() const { return !round_.empty(); }
  void SaveAll();

 private:
  void Save(size_t most);

  CoreContext& context_;
  Inventory& inventory_;
  Stores& stores_;
  std::vector<SegmentId> round_;
  std::optional<Time> next_round_;
};

}  // namespace kvtier::daemon
