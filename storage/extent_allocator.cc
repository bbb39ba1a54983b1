#include "storage/extent_allocator.h"

#include <iterator>

#include "base/errors.h"

namespace kvtier {

ExtentAllocator::ExtentAllocator(Bytes capacity) : capacity_(RoundDown(capacity, kPageSize)) {
  Insert({Bytes(0), capacity_});
}

std::optional<ExtentList> ExtentAllocator::Allocate(Bytes size) {
  Bytes wanted = Padded(size);
  if (wanted > free_) return std::nullopt;
  ExtentList extents;
  while (wanted > Bytes(0)) {
    auto choice = size_and_offset_.lower_bound({wanted, Bytes(0)});
    if (choice == size_and_offset_.end()) {
      choice = size_and_offset_.lower_bound({size_and_offset_.rbegin()->first, Bytes(0)});
    }
    const Extent range{choice->second, choice->first};
    const Extent taken{range.offset, std::min(wanted, range.size)};
    Erase(range);
    Insert({taken.end(), range.size - taken.size});
    extents.push_back(taken);
    wanted -= taken.size;
  }
  return extents;
}

ExtentList ExtentAllocator::AllocateHighest(Bytes size) {
  ExtentList extents;
  while (size > Bytes(0)) {
    const Extent range{size_by_offset_.rbegin()->first, size_by_offset_.rbegin()->second};
    const Bytes taken = std::min(size, range.size);
    Erase(range);
    Insert({range.offset, range.size - taken});
    extents.push_back({range.end() - taken, taken});
    size -= taken;
  }
  return extents;
}

void ExtentAllocator::Extend(Bytes capacity) {
  const Bytes before =
      std::exchange(capacity_, std::max(capacity_, RoundDown(capacity, kPageSize)));
  if (capacity_ > before) FreeOne({before, capacity_ - before});
}

bool ExtentAllocator::Reserve(const ExtentList& extents) {
  for (size_t i = 0; i < extents.size(); ++i) {
    if (ReserveOne(extents[i])) continue;
    while (i > 0) FreeOne(extents[--i]);
    return false;
  }
  return true;
}

bool ExtentAllocator::ReserveOne(Extent wanted) {
  const bool aligned = wanted.offset % kPageSize == Bytes(0) && wanted.size % kPageSize == Bytes(0);
  auto found = size_by_offset_.upper_bound(wanted.offset);
  if (!aligned || wanted.size == Bytes(0) || found == size_by_offset_.begin()) return false;
  --found;
  const Extent range{found->first, found->second};
  if (wanted.offset >= range.end() || wanted.size > range.end() - wanted.offset) return false;
  Erase(range);
  Insert({range.offset, wanted.offset - range.offset});
  Insert({wanted.end(), range.end() - wanted.end()});
  return true;
}

void ExtentAllocator::Free(const ExtentList& extents) {
  for (const Extent& extent : extents) FreeOne(extent);
}

void ExtentAllocator::FreeOne(Extent extent) {
  const auto next = size_by_offset_.lower_bound(extent.offset);
  const Extent after =
      next == size_by_offset_.end() ? Extent{capacity_, {}} : Extent{next->first, next->second};
  const Extent before = next == size_by_offset_.begin()
                            ? Extent{}
                            : Extent{std::prev(next)->first, std::prev(next)->second};
  KVTIER_INVARIANT(before.end() <= extent.offset && extent.end() <= after.offset);
  if (after.size > Bytes(0) && after.offset == extent.end()) {
    Erase(after);
    extent.size += after.size;
  }
  if (before.size > Bytes(0) && before.end() == extent.offset) {
    Erase(before);
    extent = {before.offset, before.size + extent.size};
  }
  Insert(extent);
}

void ExtentAllocator::Insert(Extent range) {
  if (range.size == Bytes(0)) return;
  size_by_offset_.emplace(range.offset, range.size);
  size_and_offset_.emplace(range.size, range.offset);
  free_ += range.size;
}

void ExtentAllocator::Erase(Extent range) {
  size_by_offset_.erase(range.offset);
  size_and_offset_.erase({range.size, range.offset});
  free_ -= range.size;
}

}  // namespace kvtier
