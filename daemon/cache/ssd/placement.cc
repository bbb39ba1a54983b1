#include "daemon/cache/ssd/placement.h"

#include <algorithm>

namespace kvtier::daemon {
namespace {

// A second branch is an edit or a retry within one conversation, and stays with it.
constexpr uint32_t kBranchesOfCommonPrefix = 2;

// Eviction in batches never frees this much, so a full tier has no such store.
bool IsFarFromFull(const Store& store) {
  return !store.writes.paused() && store.writes.HasRoomFor(store.space.size().data / 4);
}

// Higher is better.
int Readiness(const Store& store, Bytes size) {
  if (store.writes.paused()) return store.health.attached() ? 1 : 0;
  return store.writes.HasRoomFor(size) ? 3 : 2;
}

}  // namespace

Store& StoreChooser::Choose(const Segment& segment) {
  if (stores_.size() == 1) return stores_.front();
  const Bytes size = Padded(segment.size());
  Store* store = StoreOfBranch(segment);
  // Keeping a prompt whole is not worth evicting for while much of another disk is empty.
  if (store == nullptr ||
      (!store->writes.HasRoomFor(size) && std::ranges::any_of(stores_, IsFarFromFull)))
    store = &LeastLoaded(size);
  placed_[store->id] += size;
  return *store;
}

// The store of the nearest position, from the segment's own up to a common prefix, that has one
// which takes writes.
Store* StoreChooser::StoreOfBranch(const Segment& segment) const {
  for (const Node* node = &segment.node();; node = node->parent) {
    for (const Segment* other : node->slots) {
      const std::optional<StoreId> id = other == nullptr ? std::nullopt : other->store();
      if (id && !stores_[*id].writes.paused()) return &stores_[*id];
    }
    if (node->parent == nullptr ||
        node->parent->ssd_branches - (node->reaches_ssd() ? 1 : 0) >= kBranchesOfCommonPrefix)
      return nullptr;
  }
}

Store& StoreChooser::LeastLoaded(Bytes size) {
  Store& best = *std::ranges::min_element(stores_, {}, [&](const Store& store) {
    return std::pair(-Readiness(store, size), placed_[store.id]);
  });
  // A store that is passed over must not get every new prompt once it is ready again.
  for (Bytes& placed : placed_) placed = std::max(placed, placed_[best.id]);
  return best;
}

Store* StoreChooser::Overflow(const Store& full, const WriteQueue::Entry& entry) {
  for (size_t step = 1; step < stores_.size() && entry.stores_tried < stores_.size(); ++step) {
    Store& next = stores_[(full.id + step) % stores_.size()];
    if (!next.writes.paused()) return &next;
  }
  return nullptr;
}

}  // namespace kvtier::daemon
