#pragma once

#include <functional>
#include <optional>
#include <tuple>
#include <vector>

#include "absl/container/btree_map.h"
#include "absl/container/btree_set.h"
#include "policy/types.h"

namespace kvtier {

// Finds a tenant's segment with the lowest score, although scores change, without scoring every
// segment. The caller puts segments that score alike into one queue, and only each queue's first
// member is scored. Every call is O(log n), and a tie goes to the queue with the lowest id.
class Ranking {
 public:
  using QueueId = uint64_t;
  struct Member {
    QueueId queue = 0;
    uint32_t order = 0;  // Within the queue; the lowest is first.
    SegmentId id{};

    // NOLINTNEXTLINE(modernize-use-nullptr): it mistakes the generated comparison with zero.
    auto operator<=>(const Member&) const = default;
  };
  struct Scored {
    float score;
    SegmentId id;
  };

  explicit Ranking(std::function<float(SegmentId)> score) : score_(std::move(score)) {}

  // All members of a queue belong to one tenant.
  void Insert(Member member, TenantId tenant);
  void Erase(Member member);
  // The scores of the queues in [first, last) have changed.
  void Invalidate(QueueId first, QueueId last);
  // All scores may have drifted. The next Lowest rescores a few queues, which take turns.
  void Expire() { expired_ = true; }
  std::optional<Scored> Lowest(TenantId tenant);

 private:
  struct Queue {
    Scored first{};  // Unless it is new, its entry in `ranks_`.
    TenantId tenant{};
    bool is_ranked = false;
    bool changed = false;
  };

  void NoteChange(QueueId id, Queue& queue);
  void Rescore(QueueId id);
  void RescoreChanged();

  std::function<float(SegmentId)> score_;
  absl::btree_set<Member> members_;
  absl::btree_map<QueueId, Queue> queues_;
  absl::btree_set<std::tuple<TenantId, float, QueueId>> ranks_;
  std::vector<QueueId> changed_;
  // The latest answer, and whose it is. A rescoring clears the latter.
  std::optional<Scored> lowest_;
  std::optional<TenantId> lowest_of_;
  bool expired_ = false;
  QueueId next_to_expire_ = 0;
};

}  // namespace kvtier
