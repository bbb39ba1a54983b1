#pragma once

#include <array>

#include "base/mutex.h"
#include "daemon/remote/status.h"
#include "policy/costs.h"

namespace kvtier::daemon {

// The store is used only while its record of generations was read at most this long ago. So this
// long after a raise has reached the store, no node fetches or uploads what is older.
inline constexpr std::chrono::seconds kGenerationsStayFresh{3};

// What is known of the way to the store: whether it works, and how fast it is. It is also the
// circuit breaker: one failed read takes the store out of use, until the next exchange of
// generations succeeds.
//
// Thread-safe.
class RemoteLink {
 public:
  // Lives while a fetch waits for the store.
  class Reading {
   public:
    explicit Reading(RemoteLink& link);
    ~Reading();
    Reading(const Reading&) = delete;
    Reading& operator=(const Reading&) = delete;

    // The store has sent something.
    void Hear() { link_.heard_ = Clock::now(); }
    // A segment of this size follows.
    void BeginSegment(Bytes size);

   private:
    RemoteLink& link_;
    Work work_;
  };

  explicit RemoteLink(std::string address) : status_{std::move(address)} {}

  // OK if the store may be used now.
  absl::Status Check() const;
  void Break(const absl::Status& why);
  // An exchange of generations has succeeded, which began at `began` and first took `reading`.
  void NoteExchange(Time began, Duration reading);

  void NoteLatency(Duration latency);
  // The best of the latest few, so that one hiccup does not make the store count as slow.
  Duration latency() const;
  // Since when fetches have waited without a byte from the store. It is now if none waits.
  Time silent_since() const { return readings_ == 0 ? Clock::now() : heard_.load(); }
  // Whether fetching, behind the fetches that are running, beats a prefill of that many seconds.
  bool IsWorthFetching(Work work, size_t connections, double prefill_seconds) const;

  void Count(RemoteEvent event);
  void NoteUpload(const absl::Status& status);
  RemoteStatus Status() const;

 private:
  absl::Status CheckLocked() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void AddLatency(Duration latency) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  // Assumed until the store has been measured, and again once the measurement is old.
  static constexpr double kAssumedBytesPerSecond = 1e9;

  std::atomic<size_t> readings_ = 0;
  std::atomic<Time> heard_{};
  mutable Mutex mutex_;
  RemoteStatus status_ ABSL_GUARDED_BY(mutex_);
  Time broke_ ABSL_GUARDED_BY(mutex_);
  Time exchanged_ ABSL_GUARDED_BY(mutex_);
  Time next_warning_ ABSL_GUARDED_BY(mutex_);
  bool warned_ ABSL_GUARDED_BY(mutex_) = false;
  std::array<Duration, 3> latencies_ ABSL_GUARDED_BY(mutex_){};
  Time latency_noted_ ABSL_GUARDED_BY(mutex_);
  TierSpeed speed_ ABSL_GUARDED_BY(mutex_){1 / kAssumedBytesPerSecond, false};
};

}  // namespace kvtier::daemon
