#pragma once

#include <algorithm>
#include <bit>
#include <cstring>
#include <vector>

#include "kvtier/namespace.h"
#include "policy/types.h"

namespace kvtier::daemon {

// Remembers why and when keys left the cache, or were refused, in 8 bytes for each. When a bucket
// of the table is full, its oldest key is forgotten.
class Departures {
 public:
  explicit Departures(size_t most_segments)
      : buckets_(std::bit_ceil(std::clamp<size_t>(most_segments / kWays, 1, kMostBuckets))) {}

  void Note(const Digest& space, std::string_view key, MissReason why, Time now) {
    const uint64_t hash = HashOf(space, key);
    Entry* entry = Find(hash);
    if (entry == nullptr) {
      entry = &*std::ranges::min_element(BucketOf(hash), {}, [](const Entry& one) {
        return std::pair(one.why != MissReason::kNone, uint32_t{one.second});
      });
    }
    *entry = Entry{TagOf(hash), SecondOf(now), why};
  }
  void Forget(const Digest& space, std::string_view key) {
    if (Entry* entry = Find(HashOf(space, key))) *entry = Entry();
  }
  // The reason is kNone for a key that is not remembered.
  Miss Of(const Digest& space, std::string_view key, Time now) {
    const Entry* entry = Find(HashOf(space, key));
    if (entry == nullptr) return {};
    return {entry->why, std::chrono::seconds((SecondOf(now) - entry->second) & kSecondMask)};
  }

 private:
  static constexpr size_t kWays = 4;
  static constexpr size_t kMostBuckets = 1 << 18;
  static constexpr uint32_t kSecondMask = (1U << 29) - 1;

  struct Entry {
    uint32_t tag = 0;
    uint32_t second : 29 = 0;
    MissReason why : 3 = MissReason::kNone;
  };
  using Bucket = std::array<Entry, kWays>;

  static uint64_t HashOf(const Digest& space, std::string_view key) {
    uint64_t salt = 0;
    std::memcpy(&salt, space.data(), sizeof salt);
    return HashOfKey(salt, key);
  }
  static uint32_t TagOf(uint64_t hash) { return hash >> 32; }
  static uint32_t SecondOf(Time time) {
    return time.time_since_epoch() / std::chrono::seconds(1) & kSecondMask;
  }
  Bucket& BucketOf(uint64_t hash) { return buckets_[hash & (buckets_.size() - 1)]; }
  Entry* Find(uint64_t hash) {
    for (Entry& entry : BucketOf(hash)) {
      if (entry.why != MissReason::kNone && entry.tag == TagOf(hash)) return &entry;
    }
    return nullptr;
  }

  std::vector<Bucket> buckets_;
};

}  // namespace kvtier::daemon
