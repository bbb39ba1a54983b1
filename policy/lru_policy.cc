#include "policy/lru_policy.h"

namespace kvtier {

LruPolicy::Entry& LruPolicy::NewEntry(const SegmentFacts& segment) {
  const size_t index = Index(segment.id);
  if (index >= entries_.size()) {
    entries_.resize(index + 1);
    spaces_.resize(index + 1);
  }
  spaces_[index] = segment.space;
  return entries_[index];
}

LruPolicy::Member LruPolicy::MemberOf(Pool pool, SegmentId segment) const {
  return {entries_[Index(segment)].last_use, segment,
          RankedUnder(pool, costs_.facts(spaces_[Index(segment)]).tenant)};
}

void LruPolicy::Add(const SegmentFacts& segment) { NewEntry(segment).last_use = ++uses_; }

void LruPolicy::Recover(const SegmentFacts& segment, std::string_view /*parent_key*/, Usage usage,
                        UnixTime /*now*/) {
  NewEntry(segment).last_use = usage.last_use.count();
}

void LruPolicy::Use(std::span<const SegmentFacts> chain) {
  for (auto segment = chain.rbegin(); segment != chain.rend(); ++segment) {
    Entry& entry = entries_[Index(segment->id)];
    ++uses_;
    for (size_t pool = 0; pool < kPoolCount; ++pool) {
      if ((entry.pools >> pool & 1) == 0) continue;
      Members& members = MembersOf(static_cast<Pool>(pool), entry);
      const Member was = MemberOf(static_cast<Pool>(pool), segment->id);
      members.erase(was);
      members.insert(members.end(), {uses_, was.id, was.tenant});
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
  MembersOf(pool, entry).insert(MemberOf(pool, segment));
}

void LruPolicy::Leave(Pool pool, SegmentId segment) {
  Entry& entry = entries_[Index(segment)];
  entry.pools &= ~(1U << Index(pool));
  MembersOf(pool, entry).erase(MemberOf(pool, segment));
}

std::optional<SegmentId> LruPolicy::Victim(Pool pool, TenantId tenant,
                                           std::optional<StoreId> store) {
  std::optional<Member> oldest;
  const auto consider = [&](const Members& members) {
    const auto first = members.lower_bound({.tenant = tenant});
    if (first != members.end() && first->tenant == tenant && (!oldest || *first < *oldest))
      oldest = *first;
  };
  consider(in_pools_[Index(pool)]);
  for (size_t id = 0; pool == Pool::kSsd && id < on_stores_.size(); ++id) {
    if (store.value_or(id) == id) consider(on_stores_[id]);
  }
  return oldest ? std::optional(oldest->id) : std::nullopt;
}

bool LruPolicy::GoesBefore(Pool /*pool*/, SegmentId one, SegmentId other) const {
  return entries_[Index(one)].last_use < entries_[Index(other)].last_use;
}

}  // namespace kvtier
