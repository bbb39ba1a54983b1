#pragma once

#include <deque>

#include "daemon/cache/ssd/sizer.h"
#include "daemon/cache/ssd/write_queue.h"

namespace kvtier::daemon {

// What the core knows of one --ssd-dir. Stores share nothing, so one can fail, hang or fill while
// the others go on. Only this folder uses a store's parts; the rest of the core asks SsdTier.
struct Store {
  Store(CoreContext& context, Inventory& inventory, StoreId number)
      : id(number),
        health(context, id),
        space(context, inventory, id),
        sizer(context, id, space, health),
        writes(context, inventory, id, space, health) {}

  const StoreId id;
  StoreHealth health;
  StoreSpace space;
  StoreSizer sizer;
  WriteQueue writes;
};

using Stores = std::deque<Store>;  // By id.

}  // namespace kvtier::daemon
