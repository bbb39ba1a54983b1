#pragma once

#include <deque>

#include "absl/container/btree_map.h"
#include "base/enum_array.h"
#include "policy/policy.h"

namespace kvtier {

// Admits everything, restores all that is stored, and evicts the least recently used. The last
// segment of a prompt counts as its oldest, so every tier keeps a prompt's head longest, and a
// prompt larger than RAM does not evict its own head.
class LruPolicy final : public Policy {
 public:
  void Add(const SegmentFacts& segment) override;
  void Use(std::span<const SegmentFacts> chain) override;
  void Enter(Pool pool, SegmentId segment, Copy copy) override;
  void Leave(Pool pool, SegmentId segment) override;
  std::optional<SegmentId> Victim(Pool pool) override;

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
  Route ChooseRoute(const Prompt& /*prompt*/, uint32_t /*have*/,
                    std::span<const RouteOption> options, Time /*now*/) override {
    return {options.back().length, {true}};
  }

 private:
  struct Entry {
    uint64_t last_use : 56 = 0;
    uint64_t pools : 8 = 0;  // One bit for each pool that it is in.
  };

  uint64_t uses_ = 0;
  std::deque<Entry> entries_;
  std::array<absl::btree_map<uint64_t, SegmentId>, kPoolCount> by_last_use_;
};

}  // namespace kvtier
