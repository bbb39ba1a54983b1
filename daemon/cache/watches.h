#pragma once

#include <deque>
#include <map>

#include "absl/container/flat_hash_map.h"
#include "absl/container/node_hash_set.h"
#include "daemon/cache/inventory.h"
#include "daemon/cache/watch.h"

namespace kvtier::daemon {

// Collects, for each watch, the keys whose positions have changed. A key is listed once however
// often it changes, and its state is read only when the watcher takes it.
class Watches {
 public:
  Watches(const CoreContext& context, Inventory& inventory)
      : context_(context), inventory_(inventory) {}

  absl::StatusOr<WatchId> Begin(WorkerId worker, const Namespace& space);
  void End(WatchId id);
  void NoteChange(const Node& node);
  // `space` is the watched namespace as it is now, which after a clear is a new one.
  WatchStep Next(WatchId id, const Namespace& space, StoreSet serving);

 private:
  struct Watch {
    WorkerId worker{};
    Digest space{};
    uint64_t generation = 0;
    StoreSet serving = 0;
    Reset reset = Reset::kStart;
    std::optional<size_t> next_to_list;  // The segment id that a snapshot has reached.
    absl::node_hash_set<std::string> changed;
    std::deque<const std::string*> in_order;
  };

  void ListSome(Watch& watch, const Namespace& space, WatchStep& step);

  const CoreContext& context_;
  Inventory& inventory_;
  std::map<WatchId, Watch> watches_;
  absl::flat_hash_map<Digest, std::vector<Watch*>> by_space_;
  uint64_t last_id_ = 0;
};

}  // namespace kvtier::daemon
