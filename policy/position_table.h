#pragma once

#include <bit>
#include <cstdint>
#include <vector>

#include "absl/container/flat_hash_map.h"

namespace kvtier {

// Names the positions of one request that have the same traits. A later cohort has a higher id.
using CohortId = uint64_t;

// What is remembered of one position of a prompt.
struct Position {
  CohortId cohort : 40 = 0;
  uint64_t depth : 20 = 0;    // Positions before it in the prompt.
  uint64_t children : 2 = 0;  // Different positions that have followed it, up to three.
  uint64_t offered : 1 = 0;   // Whether a publish has included it.
  // Whether a hit is likely to need its window or snapshot: it is near the end of its prompt, or
  // just before a place where prompts part.
  uint64_t near_end : 1 = 0;
};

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
