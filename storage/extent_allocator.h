#pragma once

#include <optional>
#include <utility>

#include "absl/container/btree_map.h"
#include "absl/container/btree_set.h"
#include "storage/extent.h"

namespace kvtier {

// Divides a fixed space into page-aligned extents. A request gets the smallest free range that
// holds it, the lowest among equals, and is split over several only when none does. So free bytes
// are always usable, and nothing ever needs compacting.
//
// Not thread-safe.
class ExtentAllocator {
 public:
  explicit ExtentAllocator(Bytes capacity);

  // `size` is padded to whole pages. Gives nullopt, with nothing changed, if that much is not free.
  [[nodiscard]] std::optional<ExtentList> Allocate(Bytes size);
  // Allocates exactly `extents`. Returns false, changing nothing, unless all are aligned and free.
  [[nodiscard]] bool Reserve(const ExtentList& extents);
  // Allocates the highest free addresses. `size` must be whole pages, and no more than free().
  ExtentList AllocateHighest(Bytes size);
  void Free(const ExtentList& extents);
  // Grows the space to `capacity`. A smaller value is ignored.
  void Extend(Bytes capacity);

  Bytes capacity() const { return capacity_; }
  Bytes free() const { return free_; }
  Bytes used() const { return capacity_ - free_; }

 private:
  bool ReserveOne(Extent wanted);
  void FreeOne(Extent extent);
  void Insert(Extent range);
  void Erase(Extent range);

  Bytes capacity_;
  Bytes free_;
  // The free ranges, none adjacent to another.
  absl::btree_map<Bytes, Bytes> size_by_offset_;
  absl::btree_set<std::pair<Bytes, Bytes>> size_and_offset_;
};

}  // namespace kvtier
