// What the cache core reports of itself.
#pragma once

#include <algorithm>
#include <vector>

#include "absl/status/status.h"
#include "daemon/cache/counters.h"
#include "daemon/cache/traffic.h"
#include "daemon/cache/types.h"

namespace kvtier::daemon {

struct StoreStatus {
  SsdCondition condition = SsdCondition::kInService;
  absl::Status reason;  // Why the store is not in service.
  bool attached = true;
  absl::Status write_error;
  uint64_t segments = 0;
  Bytes capacity;
  Bytes used;
  Bytes index_used;  // As IndexCost charges it.
  Bytes pinned;
  Bytes erasing;  // Evicted, and reusable after the next commit.
  Bytes excess;   // Beyond a lowered size, and still in use.
};

struct CacheStatus {
  Bytes SumOfStores(Bytes StoreStatus::*part) const {
    Bytes total;
    for (const StoreStatus& store : stores) total += store.*part;
    return total;
  }
  // The first store in the worst condition. There must be a store.
  const StoreStatus& worst_store() const {
    return *std::ranges::max_element(stores, {}, &StoreStatus::condition);
  }
  absl::Status write_error() const {
    absl::Status first;
    for (const StoreStatus& store : stores) first.Update(store.write_error);
    return first;
  }

  CacheCounters counters;
  PerTier<Bytes> capacity;
  PerTier<Bytes> used;
  std::vector<StoreStatus> stores;
  Bytes unique;     // Each stored segment counts once, however many copies it has.
  Bytes unwritten;  // Queued for the SSD, or being written.
  Bytes pinned;
  Bytes pin_limit;
  size_t entries = 0;
  size_t remembered = 0;  // Keys of which the policy keeps a history.
  size_t tenants = 0;
  size_t namespaces = 0;
  size_t leases = 0;
  size_t loads = 0;
  size_t holds = 0;
};

struct TenantStatus {
  std::string name;
  bool configured = false;
  bool active = false;
  Quota quota;
  Bytes ram;  // With what running transfers are filling, as `ssd` is.
  Bytes ssd;
};

struct NamespaceStatus {
  Digest id{};
  std::string tenant;
  std::string model;
  Shape shape;
  PerTier<Bytes> used;
  Traffic traffic;
  std::optional<Duration> since_last_use;
  std::vector<std::string> differing_fields;
  uint32_t workers = 0;
};

}  // namespace kvtier::daemon
