#pragma once

#include <deque>
#include <tuple>
#include <vector>

#include "absl/container/btree_set.h"
#include "base/enum_array.h"
#include "policy/policy.h"

namespace kvtier {

// Admits everything, restores all that is stored, and evicts the least recently used. The last
// segment of a prompt counts as its oldest, so every tier keeps a prompt's head longest, and a
// prompt larger than RAM does not evict its own head.
class LruPolicy final : public Policy {
 public:
  explicit LruPolicy(const Costs& costs) : costs_(costs) {}

  void Add(const SegmentFacts& segment) override;
  void Recover(const SegmentFacts& segment, std::string_view parent_key, Usage usage,
               UnixTime now) override;
  void Use(std::span<const SegmentFacts> chain) override;
  void Enter(Pool pool, SegmentId segment, std::optional<StoreId> copy) override;
  void Leave(Pool pool, SegmentId segment) override;
  std::optional<SegmentId> Victim(Pool pool, TenantId tenant,
                                  std::optional<StoreId> store) override;
  bool GoesBefore(Pool pool, SegmentId one, SegmentId other) const override;

  Judgement WhyVictim(Pool /*pool*/, SegmentId /*segment*/) override {
    return {true, Reason::kLeastRecentlyUsed};
  }
  Judgement AdmitToSsd(SegmentId /*segment*/, Occasion /*occasion*/,
                       bool /*ssd_is_free*/) override {
    return {true};
  }
  Judgement AdmitToRam(const SegmentFacts& /*offered*/, SegmentId /*victim*/,
                       std::optional<bool> /*ssd_is_free*/) override {
    return {true};
  }
  Judgement PromoteToGpu(SegmentId /*segment*/, SegmentId /*victim*/) override { return {true}; }
  Route ChooseRoute(const Prompt& /*prompt*/, EngineState /*engine*/,
                    std::span<const RouteOption> options, Time /*now*/) override {
    return {options.back().length, {true}};
  }

 private:
  struct Member {
    bool operator<(const Member& other) const {
      return std::tie(tenant, last_use, id) < std::tie(other.tenant, other.last_use, other.id);
    }

    uint64_t last_use = 0;
    SegmentId id{};
    TenantId tenant{};
  };
  using Members = absl::btree_set<Member>;

  struct Entry {
    uint64_t last_use : 50 = 0;
    uint64_t store : 8 = 0;
    uint64_t pools : kPoolCount = 0;  // One bit for each pool that it is in.
  };

  Entry& NewEntry(const SegmentFacts& segment);
  Member MemberOf(Pool pool, SegmentId segment) const;
  Members& MembersOf(Pool pool, const Entry& entry) {
    return pool == Pool::kSsd ? on_stores_[entry.store] : in_pools_[Index(pool)];
  }

  const Costs& costs_;
  // A recovered segment's last use is its Unix time in milliseconds. Uses count on from beyond
  // those.
  uint64_t uses_ = uint64_t{1} << 48;
  std::deque<Entry> entries_;
  std::deque<SpaceId> spaces_;  // Apart from the entries, which have no spare bits.
  std::array<Members, kPoolCount> in_pools_;
  std::vector<Members> on_stores_;
};

}  // namespace kvtier
