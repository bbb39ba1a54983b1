#include "policy/lru_policy.h"

namespace kvtier {

LruPolicy::Entry& LruPolicy::EntryOf(SegmentId segment) {
  if (Index(segment) >= entries_.size()) entries_.resize(Index(segment) + 1);
  return entries_[Index(segment)];
}

void LruPolicy::Add(const SegmentFacts& segment) { EntryOf(segment.id).last_use = ++uses_; }

void LruPolicy::Recover(const SegmentFacts& segment, std::string_view /*parent_key*/, Usage usage,
                        UnixTime /*now*/) {
  EntryOf(segment.id).last_use = usage.last_use.count();
}

void LruPolicy::Use(std::span<const SegmentFacts> chain) {
  for (auto segment = chain.rbegin(); segment != chain.rend(); ++segment) {
    Entry& entry = entries_[Index(segment->id)];
    ++uses_;
    for (size_t pool = 0; pool < kPoolCount; ++pool) {
      if ((entry.pools >> pool & 1) == 0) continue;
      Members& members = MembersOf(static_cast<Pool>(pool), entry);
      members.erase({uint64_t{entry.last_use}, segment->id});
      members.emplace_hint(members.end(), uses_, segment->id);
    }
    entry.last_use = uses_;
  }
}

void LruPolicy::Enter(Pool pool, SegmentId segment, std::optional<StoreId> copy) {
  Entry& entry = entries_[Index(segment)];
  entry.pools |= 1U << Index(pool);
  if (pool == Pool::kSsd) {
    entry.store = *copy;
    if (*copy >= on_stores_.size()) on_stores_.resize(*copy + 1);
  }
  MembersOf(pool, entry).emplace(uint64_t{entry.last_use}, segment);
}

void LruPolicy::Leave(Pool pool, SegmentId segment) {
  Entry& entry = entries_[Index(segment)];
  entry.pools &= ~(1U << Index(pool));
  MembersOf(pool, entry).erase({uint64_t{entry.last_use}, segment});
}

std::optional<SegmentId> LruPolicy::Victim(Pool pool, std::optional<StoreId> store) {
  const Members* oldest = &in_pools_[Index(pool)];
  for (size_t id = 0; pool == Pool::kSsd && id < on_stores_.size(); ++id) {
    const Members& members = on_stores_[id];
    if (store.value_or(id) == id && !members.empty() &&
        (oldest->empty() || *members.begin() < *oldest->begin()))
      oldest = &members;
  }
  return oldest->empty() ? std::nullopt : std::optional(oldest->begin()->second);
}

}  // namespace kvtier
