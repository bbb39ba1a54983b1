#pragma once

#include <functional>
#include <optional>
#include <tuple>
#include <vector>

#include "absl/container/btree_map.h"
#include "absl/container/btree_set.h"
#include "policy/types.h"

namespace kvtier {

// Finds the segment with the lowest score, although scores change, without scoring every segment.
// The caller puts segments that score alike into one queue, and only each queue's first member is
// scored. Every call is O(log n), and a tie goes to the queue with the lowest id.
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

  void Insert(Member member);
  void Erase(Member member);
  // The scores of the queues in [first, last) have changed.
  void Invalidate(QueueId first, QueueId last);
  // All scores may have drifted. The next Lowest rescores a few queues, which take turns.
  void Expire() { expired_ = true; }
  std::optional<Scored> Lowest();

 private:
  struct Queue {
    Scored first{};  // Unless it is new, its entry in `ranks_`.
    bool is_ranked = false;
    bool changed = false;
  };

  void NoteChange(QueueId id, Queue& queue);
  void Rescore(QueueId id);
  void RescoreChanged();

  std::function<float(SegmentId)> score_;
  absl::btree_set<Member> members_;
  absl::btree_map<QueueId, Queue> queues_;
  absl::btree_set<std::tuple<float, QueueId>> ranks_;
  std::vector<QueueId> changed_;
  std::optional<Scored> lowest_;  // As of the last rescoring.
  bool expired_ = false;
  QueueId next_to_expire_ = 0;
};

}  // namespace kvtier
