#pragma once

#include <functional>
#include <optional>
#include <tuple>
#include <vector>

#include "absl/container/btree_map.h"
#include "absl/container/btree_set.h"
#include "policy/types.h"

namespace kvtier {

// Finds the segment with the lowest score, although scores change with time, without scoring every
// segment. The caller puts segments that differ only in age into one queue. A score rises with age
// to a peak and then falls, so a queue's lowest score is at one of its two ends, and only the ends
// are scored. Every call is O(log n), and a tie goes to the oldest segment.
class Ranking {
 public:
  using QueueId = uint64_t;
  struct Member {
    uint64_t order = 0;  // Lower is older.
    SegmentId id{};

    bool operator==(const Member&) const = default;
    bool operator<(const Member& other) const {
      return order != other.order ? order < other.order : id < other.id;
    }
  };

  explicit Ranking(std::function<double(SegmentId)> score) : score_(std::move(score)) {}

  void Insert(QueueId queue, Member member);
  void Erase(QueueId queue, Member member);
  // Marks the scores as stale. The next Lowest rescores a bounded number of queues, round-robin.
  void Expire() { expired_ = true; }
  std::optional<SegmentId> Lowest();

  // Appends the members of the queues in [first, last) whose order is in [from, to).
  void Collect(QueueId first, QueueId last, uint64_t from, uint64_t to,
               std::vector<SegmentId>& found) const;

 private:
  using Rank = std::tuple<double, Member, QueueId>;
  struct Queue {
    absl::btree_set<Member> members;
    std::optional<Rank> rank;  // Its entry in `ranks_`.
    bool changed = false;
  };

  void NoteChange(QueueId id, Queue& queue, Member member);
  void Rescore(QueueId id, Queue& queue);

  std::function<double(SegmentId)> score_;
  absl::btree_map<QueueId, Queue> queues_;
  absl::btree_set<Rank> ranks_;
  std::vector<QueueId> changed_;
  bool expired_ = false;
  QueueId next_to_expire_ = 0;
};

}  // namespace kvtier
