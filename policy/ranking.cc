#include "policy/ranking.h"

#include <utility>

namespace kvtier {
namespace {

constexpr size_t kQueuesPerExpiry = 128;
// Bounds the work that one Lowest finds waiting.
constexpr size_t kMostChanged = 256;

}  // namespace

void Ranking::Insert(QueueId queue, Member member) {
  Queue& found = queues_[queue];
  found.members.insert(member);
  NoteChange(queue, found, member);
}

void Ranking::Erase(QueueId queue, Member member) {
  Queue& found = queues_.at(queue);
  found.members.erase(member);
  NoteChange(queue, found, member);
}

void Ranking::NoteChange(QueueId id, Queue& queue, Member member) {
  const auto& members = queue.members;
  const bool inside = !members.empty() && *members.begin() < member && member < *members.rbegin();
  if (inside || std::exchange(queue.changed, true)) return;
  changed_.push_back(id);
  if (changed_.size() >= kMostChanged) Lowest();
}

void Ranking::Rescore(QueueId id, Queue& queue) {
  if (queue.members.empty()) {
    if (queue.rank) ranks_.erase(*queue.rank);
    queues_.erase(id);
    return;
  }
  const Member oldest = *queue.members.begin();
  const Member youngest = *queue.members.rbegin();
  Rank rank{score_(oldest.id), oldest, id};
  if (youngest != oldest) rank = std::min(rank, {score_(youngest.id), youngest, id});
  if (queue.rank == rank) return;
  if (queue.rank) ranks_.erase(*queue.rank);
  ranks_.insert(*(queue.rank = rank));
}

std::optional<SegmentId> Ranking::Lowest() {
  for (const QueueId id : changed_) {
    Queue& queue = queues_.at(id);
    queue.changed = false;
    Rescore(id, queue);
  }
  changed_.clear();
  if (std::exchange(expired_, false)) {
    auto next = queues_.lower_bound(next_to_expire_);
    for (size_t left = std::min(kQueuesPerExpiry, queues_.size()); left > 0; --left, ++next) {
      if (next == queues_.end()) next = queues_.begin();
      Rescore(next->first, next->second);
      next_to_expire_ = next->first + 1;
    }
  }
  if (ranks_.empty()) return std::nullopt;
  return std::get<Member>(*ranks_.begin()).id;
}

void Ranking::Collect(QueueId first, QueueId last, uint64_t from, uint64_t to,
                      std::vector<SegmentId>& found) const {
  for (auto queue = queues_.lower_bound(first); queue != queues_.end() && queue->first < last;
       ++queue) {
    const auto& members = queue->second.members;
    for (auto next = members.lower_bound({from}); next != members.end() && next->order < to; ++next)
      found.push_back(next->id);
  }
}

}  // namespace kvtier
