#include "bench/simulate/modelled_tiers.h"

#include <algorithm>

#include "base/overloaded.h"

namespace kvtier::bench {
namespace {

constexpr std::chrono::microseconds kDiskLatency{20};
constexpr std::chrono::milliseconds kCommitTime{2};
constexpr std::chrono::milliseconds kCommitInterval{100};

}  // namespace

void ModelledTiers::At(Time time, std::function<void()> action) {
  agenda_.emplace(std::max(time, now_), std::move(action));
}

void ModelledTiers::RunUntilIdle() {
  while (!agenda_.empty()) {
    const auto next = agenda_.extract(agenda_.begin());
    if (std::exchange(now_, next.key()) < next.key()) cache_.AdvanceTo(now_);
    next.mapped()();
    // The daemon, too, often learns of several completions at once.
    if (agenda_.empty() || agenda_.begin()->first > now_) ExecuteOrders();
  }
}

Duration ModelledTiers::TimeFor(Bytes size, Bytes DeviceSpeeds::*speed, Duration latency) const {
  if (!speeds_) return {};
  return latency + FromSeconds(static_cast<double>(size.count()) /
                               static_cast<double>(((*speeds_).*speed).count()));
}

void ModelledTiers::ExecuteOrders() {
  for (bool notified = true; notified || cache_.has_backlog();) {
    notified = false;
    for (const daemon::Order& order : cache_.TakeOrders()) {
      notified = notified || std::holds_alternative<daemon::Notice>(order);
      Execute(order);
    }
  }
  StartDisk();
}

void ModelledTiers::Execute(const daemon::Order& order) {
  std::visit(
      Overloaded{
          [&](const daemon::StoreOrder& of_store) { Execute(of_store.job); },
          [&](const daemon::CopySegments& copy) {
            Bytes size;
            for (const daemon::CopyItem& item : copy.items) size += item.size;
            Time& done =
                copy.direction == daemon::Direction::kToWorker ? restores_done_ : publishes_done_;
            done = std::max({done, restores_done_, now_}) + TimeFor(size, &DeviceSpeeds::ram, {});
            At(done, [this, id = copy.transfer, batch = copy.batch] {
              cache_.Complete(daemon::CopyDone{id, batch, true});
            });
          },
          [&](const daemon::Notice& notice) { listener_(notice.transfer, notice.event); },
          [](const auto& /*needs a GPU or a view*/) {}},
      order);
}

void ModelledTiers::Execute(const daemon::StoreJob& job) {
  std::visit(Overloaded{[&](const daemon::ReadSegment& read) {
                          reads_.push_back({read.segment, TotalSize(read.ssd)});
                        },
                        [&](const daemon::WriteSegment& write) {
                          writes_.push_back({write.segment, TotalSize(write.ssd)});
                        },
                        [&](const daemon::ChangeIndex&) {
                          ++changes_;
                          ScheduleCommit(kCommitInterval);
                        },
                        [&](const daemon::CommitIndex&) { ScheduleCommit(kCommitTime); },
                        [](const auto& /*needs a fault or an operator*/) {}},
             job);
}

void ModelledTiers::StartDisk() {
  // A disk that takes no time is never busy.
  while ((!disk_busy_ || !speeds_) && !(reads_.empty() && writes_.empty())) {
    const bool is_read = !reads_.empty();
    std::deque<DiskJob>& queue = is_read ? reads_ : writes_;
    const DiskJob job = queue.front();
    queue.pop_front();
    disk_busy_ = true;
    if (!is_read) ssd_written_ += job.size;
    At(now_ + TimeFor(job.size, is_read ? &DeviceSpeeds::ssd_read : &DeviceSpeeds::ssd_write,
                      kDiskLatency),
       [this, is_read, segment = job.segment] {
         disk_busy_ = false;
         cache_.Complete(is_read ? daemon::OrderDone(daemon::ReadDone{segment})
                                 : daemon::WriteDone{segment});
       });
  }
}

void ModelledTiers::ScheduleCommit(Duration delay) {
  const Time due = speeds_ ? now_ + delay : now_;
  if (due >= next_commit_) return;
  next_commit_ = due;
  At(due, [this] {
    if (now_ != next_commit_) return;
    next_commit_ = Time::max();
    cache_.Complete(daemon::CommitDone{.changes = changes_});
  });
}

}  // namespace kvtier::bench
