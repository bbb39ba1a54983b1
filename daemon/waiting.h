// Waits that end early on a stop request or a timeout.
#pragma once

#include <condition_variable>
#include <future>
#include <optional>
#include <stop_token>
#include <thread>

#include "kvtier/units.h"

namespace kvtier::daemon {

// How long the daemon waits to inspect a directory before it treats the disk as hung.
inline constexpr std::chrono::seconds kTimeToLookAtDisk{5};

// Returns false, at once, when a stop is requested.
inline bool SleepUnlessStopped(const std::stop_token& stop, Duration time) {
  std::mutex mutex;
  std::unique_lock lock(mutex);
  std::condition_variable_any().wait_for(lock, stop, time, [] { return false; });
  return !stop.stop_requested();
}

// Runs `work`, which a hung disk could block forever, on a new thread. Returns nullopt after
// `time`. The thread then keeps running, so `work` must own everything that it uses.
template <typename Work>
auto UnlessHung(Duration time, Work work) -> std::optional<decltype(work())> {
  std::packaged_task<decltype(work())()> task(std::move(work));
  auto result = task.get_future();
  std::thread thread(std::move(task));
  if (result.wait_for(time) != std::future_status::ready) {
    thread.detach();
    return std::nullopt;
  }
  thread.join();
  return result.get();
}

}  // namespace kvtier::daemon
