#pragma once

#include <atomic>
#include <thread>
#include <utility>
#include <vector>

#include "absl/functional/any_invocable.h"
#include "base/mutex.h"
#include "daemon/telemetry/meter.h"

namespace kvtier::daemon {

// A mutex that records how long it is waited for and held. Wait on it with
// std::condition_variable_any, so that a sleep does not count as a hold.
class ABSL_LOCKABLE TimedMutex {
 public:
  struct Times {
    Histogram waited;
    Histogram held;
  };

  void lock() ABSL_EXCLUSIVE_LOCK_FUNCTION() {
    const Time asked = Clock::now();
    ++waiting_;
    mutex_.lock();
    --waiting_;
    ++turns_;
    taken_ = Clock::now();
    times_.waited.Add(taken_ - asked);
  }

  void unlock() ABSL_UNLOCK_FUNCTION() {
    auto tasks = std::exchange(after_unlock_, {});
    if (!tasks.empty()) ++running_tasks_;
    times_.held.Add(Clock::now() - taken_);
    mutex_.unlock();
    if (tasks.empty()) return;
    for (auto& task : tasks) task();
    tasks.clear();
    --running_tasks_;
  }

  // Runs `task` on this thread as soon as it has unlocked. A thread that is woken under the lock
  // may take the holder's core, and so keep everyone waiting. `task` must not take this lock.
  void AfterUnlock(absl::AnyInvocable<void()> task) ABSL_EXCLUSIVE_LOCKS_REQUIRED(this) {
    after_unlock_.push_back(std::move(task));
  }

  // Returns once no thread is running such tasks.
  void AwaitTasks() const ABSL_LOCKS_EXCLUDED(this) {
    while (running_tasks_ > 0) std::this_thread::sleep_for(kPause);
  }

  // The mutex is not fair, so a job that takes it again and again calls this between its steps. It
  // returns once the threads that are waiting now have had their turns.
  void LetOthersIn() const ABSL_LOCKS_EXCLUDED(this) {
    for (const uint64_t until = turns_ + waiting_; waiting_ > 0 && turns_ < until;)
      std::this_thread::sleep_for(kPause);
  }

  const Times& times() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(this) { return times_; }

 private:
  static constexpr std::chrono::microseconds kPause{20};

  std::mutex mutex_;
  std::vector<absl::AnyInvocable<void()>> after_unlock_;
  std::atomic<size_t> running_tasks_ = 0;
  std::atomic<uint64_t> waiting_ = 0;
  std::atomic<uint64_t> turns_ = 0;
  Time taken_;
  Times times_;
};

}  // namespace kvtier::daemon
