#include "base/thread_pool.h"

#include <pthread.h>
#include <sched.h>
#include <unistd.h>

#include <algorithm>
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

void ThreadPool::Post(Task task, Priority priority, Charge charge) {
  const Lock lock(mutex_);
  priority == Priority::kBackground ? background_.Push(std::move(task), charge)
                                    : foreground_.Push(std::move(task), charge, Index(priority));
  if (Runnable() > idle_ && threads_.size() < max_threads_ && !stopping_) {
    threads_.emplace_back([this, creator_is_confined = is_confined] {
      SetAffinity(cpus_, creator_is_confined);
      Work();
    });
  }
  if (Runnable() > 0) changed_.NotifyOne();
}

size_t ThreadPool::Runnable() const {
  return foreground_.size() + std::min(background_.size(), (max_threads_ + 1) / 2 - in_background_);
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
  in_background = foreground_.empty();
  in_background_ += in_background ? 1 : 0;
  Task task = in_background ? background_.Pop() : TakeForeground();
  if (Runnable() > 0 && idle_ > 0) changed_.NotifyOne();  // It may have left its background place.
  return task;
}

Duration ThreadPool::GiveWay(Priority priority, Flow flow) {
  const auto more_urgent = [&] {
    const Lock lock(mutex_);
    const bool waits =
        Runnable() > idle_ && !foreground_.empty() &&
        (priority == Priority::kBackground ||
         (foreground_.front_rank() < Index(priority) && foreground_.FrontGoesBefore(flow)));
    return waits ? TakeForeground() : nullptr;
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

ThreadPool::Task ThreadPool::TakeForeground() {
  if (foreground_.front_rank() == Index(Priority::kRestore)) last_restore_ = Clock::now();
  return foreground_.Pop();
}

void NameThisThread(const char* name) { pthread_setname_np(pthread_self(), name); }

}  // namespace kvtier
