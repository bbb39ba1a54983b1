#pragma once

#include <atomic>
#include <string>
#include <thread>
#include <vector>

#include "absl/functional/any_invocable.h"
#include "base/fair_queue.h"
#include "base/mutex.h"

namespace kvtier {

// Shares threads between flows (see FairQueue), and runs a flow's tasks in order of priority, then
// of arrival. A thread starts when a task finds no idle one, up to a limit. Background tasks wait
// for every flow's others, and get at most half of that limit, to leave cores for other work.
class ThreadPool {
 public:
  using Task = absl::AnyInvocable<void()>;
  enum class Priority { kRestore, kVerify, kPublish, kBackground };

  // `name` shows in top and gdb; Linux allows 15 bytes. The threads keep to `cpus`, if any are
  // given.
  ThreadPool(std::string name, size_t max_threads, std::vector<int> cpus = {});
  ~ThreadPool() { Join(); }

  void Post(Task task, Priority priority = Priority::kRestore, Charge charge = {});
  // A long task calls this between its steps, with its own priority and no lock held. It runs the
  // more urgent tasks that no idle thread can take, and returns the time that they took.
  Duration GiveWay(Priority priority, Flow flow = {});
  // Runs the queued tasks and ends the threads. Only the pool's own tasks may post meanwhile.
  void Join();

 private:
  void Work();
  Task Next(bool& in_background);
  size_t Runnable() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  Task TakeForeground() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const std::string name_;
  const size_t max_threads_;
  const std::vector<int> cpus_;
  std::atomic<Time> last_restore_{};
  Mutex mutex_;
  Condition changed_;
  FairQueue<Task, static_cast<size_t>(Priority::kBackground)> foreground_ ABSL_GUARDED_BY(mutex_);
  FairQueue<Task> background_ ABSL_GUARDED_BY(mutex_);
  size_t in_background_ ABSL_GUARDED_BY(mutex_) = 0;
  size_t idle_ ABSL_GUARDED_BY(mutex_) = 0;
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::vector<std::jthread> threads_ ABSL_GUARDED_BY(mutex_);
};

void NameThisThread(const char* name);

}  // namespace kvtier
