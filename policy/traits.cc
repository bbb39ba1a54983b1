#include "policy/traits.h"

#include <algorithm>
#include <cmath>

#include "base/enum_array.h"

namespace kvtier {

uint8_t Traits::BandOf(uint64_t count) {
  if (count == 0) return 0;
  return static_cast<uint8_t>(std::min(1 + 2 * std::log2(static_cast<double>(count)), 31.0));
}

uint64_t Traits::Packed() const {
  uint64_t packed = 0;
  const auto put = [&](uint64_t value, unsigned bits) { packed = packed << bits | value; };
  put(Index(hint), 2);
  put(usual_gap, 6);
  put(last_gap, 5);
  put(answer, 5);
  put(length, 5);
  put(growth, 5);
  put(turn, 6);
  put(Index(link), 3);
  put(Index(role), 2);
  return packed;
}

Traits Traits::Unpacked(uint64_t packed, uint8_t space) {
  const auto take = [&](unsigned bits) {
    const auto value = static_cast<uint8_t>(packed & ((1U << bits) - 1));
    packed >>= bits;
    return value;
  };
  return {.role = static_cast<Role>(take(2)),
          .link = std::min(static_cast<Link>(take(3)), Link::kCommonPrefix),
          .turn = take(6),
          .growth = take(5),
          .length = take(5),
          .answer = take(5),
          .last_gap = take(5),
          .usual_gap = take(6),
          .hint = std::min(static_cast<Hint>(take(2)), Hint::kEnded),
          .space = space};
}

}  // namespace kvtier
