#include "storage/arena_allocator.h"

#include <algorithm>

#include "base/posix.h"

namespace kvtier {

ArenaParts::ArenaParts(Bytes size, size_t nodes)
    : size_(size),
      count_(nodes),
      part_size_(
          RoundDown(size / nodes, size / nodes < kHugePageSize ? kPageSize : kHugePageSize)) {}

Extent ArenaParts::operator[](size_t node) const {
  const Bytes offset = part_size_ * node;
  return {offset, node + 1 == count_ ? size_ - offset : part_size_};
}

NumaIndex ArenaParts::NodeAt(Bytes offset) const {
  return offset >= part_size_ * (count_ - 1) ? count_ - 1 : offset / part_size_;
}

ArenaAllocator::ArenaAllocator(Bytes capacity, size_t nodes)
    : capacity_(RoundDown(capacity, kPageSize)), parts_(capacity_, nodes) {
  while (nodes_.size() < nodes) nodes_.emplace_back(parts_[nodes_.size()].size);
}

std::optional<ExtentList> ArenaAllocator::Allocate(Bytes size, std::optional<NumaIndex> wanted) {
  Bytes left = Padded(size);
  if (left > free_) return std::nullopt;
  free_ -= left;
  ExtentList extents;
  while (left > Bytes(0)) {
    const size_t node =
        wanted && free_on(*wanted) >= left
            ? *wanted
            : std::ranges::max_element(nodes_, {}, &ExtentAllocator::free) - nodes_.begin();
    const Bytes taken = std::min(left, nodes_[node].free());
    const std::optional<ExtentList> within_part = nodes_[node].Allocate(taken);
    for (const Extent& extent : *within_part)
      extents.push_back({parts_[node].offset + extent.offset, extent.size});
    left -= taken;
  }
  return extents;
}

void ArenaAllocator::Free(const ExtentList& extents) {
  for (const Extent& extent : extents) {
    const NumaIndex node = parts_.NodeAt(extent.offset);
    nodes_[node].Free({{extent.offset - parts_[node].offset, extent.size}});
    free_ += extent.size;
  }
}

}  // namespace kvtier
