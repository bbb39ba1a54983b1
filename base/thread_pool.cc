#include "base/thread_pool.h"

#include <pthread.h>
#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <span>
#include <utility>

#include "base/enum_array.h"

namespace kvtier {

namespace {

constexpr std::chrono::milliseconds kCallsLinger{2};

thread_local bool is_confined = false;  // To the CPUs of its pool.

// A thread inherits its creator's CPUs, and the creator may belong to another pool.
void SetAffinity(const std::vector<int>& cpus, bool creator_is_confined) {
  is_confined = !cpus.empty();
  cpu_set_t allowed{};
  for (const int cpu : cpus) CPU_SET(cpu, &allowed);
  if (is_confined ||
      (creator_is_confined && sched_getaffinity(getpid(), sizeof allowed, &allowed) == 0))
    sched_setaffinity(0, sizeof allowed, &allowed);
}

}  // namespace

ThreadPool::ThreadPool(std::string name, size_t max_threads, std::vector<int> cpus)
    : name_(std::move(name)), max_threads_(max_threads), cpus_(std::move(cpus)) {}

void ThreadPool::Join() {
  std::vector<std::jthread> threads;
  {
    const Lock lock(mutex_);
    stopping_ = true;
    threads.swap(threads_);
  }
  changed_.NotifyAll();
}

void ThreadPool::Post(Task task, Priority priority) {
  const Lock lock(mutex_);
  queues_[Index(priority)].push_back(std::move(task));
  ++queued_;
  if (Runnable() > idle_ && threads_.size() < max_threads_ && !stopping_) {
    threads_.emplace_back([this, creator_is_confined = is_confined] {
      SetAffinity(cpus_, creator_is_confined);
      Work();
    });
  }
  if (Runnable() > 0) changed_.NotifyOne();
}

size_t ThreadPool::Runnable() const {
  const size_t background = queues_[Index(Priority::kBackground)].size();
  return queued_ - background + std::min(background, (max_threads_ + 1) / 2 - in_background_);
}

void ThreadPool::Work() {
  NameThisThread(name_.c_str());
  bool in_background = false;
  while (Task task = Next(in_background)) task();
}

// `in_background` is about this thread's last task, and then about the one returned.
ThreadPool::Task ThreadPool::Next(bool& in_background) {
  const Lock lock(mutex_);
  in_background_ -= in_background ? 1 : 0;
  ++idle_;
  while (Runnable() == 0 && !stopping_) changed_.Wait(mutex_);
  --idle_;
  if (Runnable() == 0) return nullptr;
  in_background = queued_ == queues_[Index(Priority::kBackground)].size();
  in_background_ += in_background ? 1 : 0;
  Task task = TakeBefore(queues_.size());
  if (Runnable() > 0 && idle_ > 0) changed_.NotifyOne();  // It may have left its background place.
  return task;
}

Duration ThreadPool::GiveWay(Priority priority) {
  const auto more_urgent = [&] {
    const Lock lock(mutex_);
    return Runnable() > idle_ ? TakeBefore(Index(priority)) : nullptr;
  };
  Duration away{};
  while (Task task = more_urgent()) {
    const Time start = Clock::now();
    task();
    away += Clock::now() - start;
  }
  // The scheduler may have queued a thread of that work's call behind this one, for milliseconds.
  // Yielding always would starve this task on a machine whose cores are all busy.
  if (const Time start = Clock::now();
      priority == Priority::kBackground && start - last_restore_.load() < kCallsLinger) {
    std::this_thread::yield();
    away += Clock::now() - start;
  }
  return away;
}

ThreadPool::Task ThreadPool::TakeBefore(size_t priority) {
  for (std::deque<Task>& queue : std::span(queues_).first(priority)) {
    if (queue.empty()) continue;
    if (&queue == &queues_[Index(Priority::kRestore)]) last_restore_ = Clock::now();
    Task task = std::move(queue.front());
    queue.pop_front();
    --queued_;
    return task;
  }
  return nullptr;
}

void NameThisThread(const char* name) { pthread_setname_np(pthread_self(), name); }

size_t UsableCpus() {
  cpu_set_t cpus;
  return sched_getaffinity(0, sizeof cpus, &cpus) == 0 ? CPU_COUNT(&cpus)
                                                       : std::thread::hardware_concurrency();
}

}  // namespace kvtier
