#include "policy/ranking.h"

#include <cmath>
#include <utility>

namespace kvtier {
namespace {

constexpr size_t kQueuesPerExpiry = 8;
// Bounds the work that one call finds waiting.
constexpr size_t kMostChanged = 32;

}  // namespace

void Ranking::Insert(Member member, TenantId tenant) {
  const auto inserted = members_.insert(member).first;
  if (inserted != members_.begin() && std::prev(inserted)->queue == member.queue) return;
  Queue& queue = queues_[member.queue];
  queue.tenant = tenant;
  NoteChange(member.queue, queue);
  if (changed_.size() >= kMostChanged) RescoreChanged();
}

void Ranking::Erase(Member member) {
  const auto next = members_.erase(members_.find(member));
  if (next != members_.begin() && std::prev(next)->queue == member.queue) return;
  NoteChange(member.queue, queues_.at(member.queue));
  if (changed_.size() >= kMostChanged) RescoreChanged();
}

void Ranking::Invalidate(QueueId first, QueueId last) {
  for (auto next = queues_.lower_bound(first); next != queues_.end() && next->first < last; ++next)
    NoteChange(next->first, next->second);
  if (changed_.size() >= kMostChanged) RescoreChanged();
}

void Ranking::NoteChange(QueueId id, Queue& queue) {
  if (!std::exchange(queue.changed, true)) changed_.push_back(id);
}

void Ranking::Rescore(QueueId id) {
  const auto found = queues_.find(id);
  const Queue was = found->second;
  const auto first = members_.lower_bound({id});
  if (first == members_.end() || first->queue != id) {
    if (was.is_ranked) ranks_.erase({was.tenant, was.first.score, id});
    queues_.erase(found);
    return;
  }
  const float score = score_(first->id);
  found->second = {{score, first->id}, was.tenant, true};
  if (was.is_ranked && was.first.score == score) return;
  if (was.is_ranked) ranks_.erase({was.tenant, was.first.score, id});
  ranks_.emplace(was.tenant, score, id);
}

void Ranking::RescoreChanged() {
  for (const QueueId id : changed_) Rescore(id);
  changed_.clear();
  lowest_of_.reset();
}

std::optional<Ranking::Scored> Ranking::Lowest(TenantId tenant) {
  if (std::exchange(expired_, false)) {
    auto next = queues_.lower_bound(next_to_expire_);
    for (size_t left = std::min(kQueuesPerExpiry, queues_.size()); left > 0; --left, ++next) {
      if (next == queues_.end()) next = queues_.begin();
      NoteChange(next->first, next->second);
      next_to_expire_ = next->first + 1;
    }
  }
  if (!changed_.empty()) RescoreChanged();
  if (std::exchange(lowest_of_, tenant) == tenant) return lowest_;
  const auto first = ranks_.lower_bound({tenant, -HUGE_VALF, 0});
  lowest_ = first == ranks_.end() || std::get<TenantId>(*first) != tenant
                ? std::nullopt
                : std::optional(queues_.at(std::get<QueueId>(*first)).first);
  return lowest_;
}

}  // namespace kvtier
