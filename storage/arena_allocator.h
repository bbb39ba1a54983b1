#pragma once

#include <vector>

#include "storage/extent_allocator.h"
#include "storage/numa.h"

namespace kvtier {

// How the RAM tier is divided among the NUMA nodes: into equal parts, one after another.
class ArenaParts {
 public:
  ArenaParts(Bytes size, size_t nodes);

  size_t count() const { return count_; }
  Extent operator[](size_t node) const;
  NumaIndex NodeAt(Bytes offset) const;

 private:
  Bytes size_;
  size_t count_;
  Bytes part_size_;  // The last part also has the remainder.
};

// Allocates the RAM tier, on a wanted node where it can. Like an ExtentAllocator, it fails only
// when too few bytes are free in all.
//
// Not thread-safe.
class ArenaAllocator {
 public:
  ArenaAllocator(Bytes capacity, size_t nodes);

  // What `wanted` has no room for goes to the nodes that have the most.
  [[nodiscard]] std::optional<ExtentList> Allocate(Bytes size, std::optional<NumaIndex> wanted);
  void Free(const ExtentList& extents);

  size_t nodes() const { return nodes_.size(); }
  Bytes capacity() const { return capacity_; }
  Bytes free() const { return free_; }
  Bytes free_on(NumaIndex node) const { return nodes_[node].free(); }
  Bytes used() const { return capacity_ - free_; }

 private:
  const Bytes capacity_;
  const ArenaParts parts_;
  Bytes free_ = capacity_;
  std::vector<ExtentAllocator> nodes_;
};

}  // namespace kvtier
