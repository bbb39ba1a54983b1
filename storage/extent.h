#pragma once

#include <algorithm>

#include "absl/container/inlined_vector.h"
#include "kvtier/units.h"

namespace kvtier {

// Every tier is allocated in multiples of this, which O_DIRECT accepts on nearly every device.
inline constexpr Bytes kPageSize = KiB(4);

constexpr Bytes Padded(Bytes size) { return RoundUp(size, kPageSize); }

struct Extent {
  Bytes offset;
  Bytes size;

  Bytes end() const { return offset + size; }
  bool operator==(const Extent&) const = default;
};

// Where a segment lies in a tier, in the order of its bytes. Usually one extent.
using ExtentList = absl::InlinedVector<Extent, 1>;

inline Bytes TotalSize(const ExtentList& extents) {
  Bytes total;
  for (const Extent& extent : extents) total += extent.size;
  return total;
}

// Walks the bytes of an extent list, which must outlive it.
class ExtentCursor {
 public:
  explicit ExtentCursor(const ExtentList& extents, Bytes skip = {}) : next_(extents.data()) {
    while (skip > Bytes(0)) skip -= Take(skip).size;
  }

  // The next contiguous piece, of at most `limit` bytes. The list must have bytes left.
  Extent Take(Bytes limit) {
    if (rest_.size == Bytes(0)) rest_ = *next_++;
    const Extent piece{rest_.offset, std::min(limit, rest_.size)};
    rest_ = {piece.end(), rest_.size - piece.size};
    return piece;
  }

  // Calls `visit` with each piece of the next `size` bytes.
  template <typename Visit>
  void Consume(Bytes size, const Visit& visit) {
    while (size > Bytes(0)) {
      const Extent piece = Take(size);
      visit(piece);
      size -= piece.size;
    }
  }

 private:
  const Extent* next_;
  Extent rest_;
};

// The extents that hold the `size` bytes that follow the first `skip` bytes of `extents`.
inline ExtentList PartOf(const ExtentList& extents, Bytes skip, Bytes size) {
  ExtentList part;
  ExtentCursor(extents, skip).Consume(size, [&](Extent piece) { part.push_back(piece); });
  return part;
}

}  // namespace kvtier
