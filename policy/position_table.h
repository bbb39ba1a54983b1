#pragma once

#include <bit>
#include <cstdint>
#include <vector>

#include "absl/container/flat_hash_map.h"

namespace kvtier {

// Names the positions of one request that have the same traits. A later cohort has a higher id.
using CohortId = uint64_t;

// Where a position lies in the prompts that have included it. This says how likely a hit is to need
// its sliding window or snapshot.
enum class Place : uint8_t {
  kMidway,
  kFormerEnd,  // It was at an end, but the latest prompt went on beyond it.
  kEnd,        // Within a window of the latest prompt's end, or of a position where prompts part.
};

// What is remembered of one position of a prompt.
struct Position {
  CohortId cohort : 39 = 0;
  uint64_t depth : 17 = 0;    // Positions before it in the prompt.
  uint64_t children : 2 = 0;  // Different positions that have followed it, up to three.
  uint64_t offered : 1 = 0;   // Whether a publish has included it.
  Place place : 2 = Place::kMidway;
  // Halving its prefix so often leaves about the positions since prompts last parted. It is zero
  // after a restart, until a request passes through the position.
  uint64_t halvings_to_fork : 3 = 0;
};
static_assert(sizeof(Position) == 8);

// Positions by the hash of their key. The table is made of many small maps, so that neither growing
// nor sweeping takes long.
class PositionTable {
 public:
  explicit PositionTable(size_t most) : maps_(std::bit_ceil(1 + most / kPerMap)) {}

  const Position* Find(uint64_t hash) const {
    const Map& map = maps_[hash & (maps_.size() - 1)];
    const auto found = map.find(hash);
    return found == map.end() ? nullptr : &found->second;
  }
  // Adds the position if it is missing. The reference lasts until the next addition.
  Position& operator[](uint64_t hash) {
    const auto [entry, added] = maps_[hash & (maps_.size() - 1)].try_emplace(hash);
    size_ += added ? 1 : 0;
    return entry->second;
  }
  // Erases, from the next map in turn, the positions whose cohort is before `first`.
  void SweepNext(CohortId first) {
    size_ -= absl::erase_if(maps_[swept_++ & (maps_.size() - 1)],
                            [&](const auto& entry) { return entry.second.cohort < first; });
  }

  size_t size() const { return size_; }

 private:
  using Map = absl::flat_hash_map<uint64_t, Position>;
  static constexpr size_t kPerMap = 2048;

  std::vector<Map> maps_;
  size_t size_ = 0;
  size_t swept_ = 0;
};

}  // namespace kvtier
