#pragma once

#include <atomic>
#include <thread>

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
    times_.held.Add(Clock::now() - taken_);
    mutex_.unlock();
  }

  // The mutex is not fair, so a job that takes it again and again calls this between its steps. It
  // returns once the threads that are waiting now have had their turns.
  void LetOthersIn() const ABSL_LOCKS_EXCLUDED(this) {
    constexpr std::chrono::microseconds kPause{20};
    for (const uint64_t until = turns_ + waiting_; waiting_ > 0 && turns_ < until;)
      std::this_thread::sleep_for(kPause);
  }

  const Times& times() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(this) { return times_; }

 private:
  std::mutex mutex_;
  std::atomic<uint64_t> waiting_ = 0;
  std::atomic<uint64_t> turns_ = 0;
  Time taken_;
  Times times_;
};

}  // namespace kvtier::daemon
