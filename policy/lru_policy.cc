#include "policy/lru_policy.h"

namespace kvtier {

void LruPolicy::Add(const SegmentFacts& segment) {
  if (Index(segment.id) >= entries_.size()) entries_.resize(Index(segment.id) + 1);
  Use({&segment, 1});
}

void LruPolicy::Use(std::span<const SegmentFacts> chain) {
  for (auto segment = chain.rbegin(); segment != chain.rend(); ++segment) {
    Entry& entry = entries_[Index(segment->id)];
    ++uses_;
    for (size_t pool = 0; pool < kPoolCount; ++pool) {
      if ((entry.pools >> pool & 1) == 0) continue;
      auto& members = by_last_use_[pool];
      members.erase(uint64_t{entry.last_use});
      members.emplace_hint(members.end(), uses_, segment->id);
    }
    entry.last_use = uses_;
  }
}

void LruPolicy::Enter(Pool pool, SegmentId segment, Copy /*copy*/) {
  Entry& entry = entries_[Index(segment)];
  entry.pools |= 1U << Index(pool);
  by_last_use_[Index(pool)].emplace(uint64_t{entry.last_use}, segment);
}

void LruPolicy::Leave(Pool pool, SegmentId segment) {
  Entry& entry = entries_[Index(segment)];
  entry.pools &= ~(1U << Index(pool));
  by_last_use_[Index(pool)].erase(uint64_t{entry.last_use});
}

std::optional<SegmentId> LruPolicy::Victim(Pool pool) {
  const auto& members = by_last_use_[Index(pool)];
  if (members.empty()) return std::nullopt;
  return members.begin()->second;
}

}  // namespace kvtier
