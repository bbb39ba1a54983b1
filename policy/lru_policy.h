#pragma once

#include <deque>

#include "absl/container/btree_map.h"
#include "base/enum_array.h"
#include "policy/policy.h"

namespace kvtier {

// Least recently used first. Within one request the deepest segment counts as the oldest, so every
// tier keeps a chain's head longest, and a chain larger than RAM does not flush itself out of it.
class LruPolicy final : public Policy {
 public:
  void Add(SegmentId segment) override;
  void Use(std::span<const SegmentId> chain) override;
  void Enter(Pool pool, SegmentId segment) override;
  void Leave(Pool pool, SegmentId segment) override;
  std::optional<SegmentId> Victim(Pool pool) const override;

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
