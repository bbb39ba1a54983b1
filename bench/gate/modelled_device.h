#pragma once

#include <atomic>
#include <functional>
#include <future>
#include <thread>
#include <vector>

#include "base/mutex.h"
#include "bench/gate/machine.h"

namespace kvtier::bench::gate {

// Stands for a GPU under continuous batching. It does one thing at a time, on the engine's CPUs: a
// step of every request that decodes, then a chunk of the oldest prefill, and so on.
//
// Thread-safe.
class ModelledDevice {
 public:
  // Does the next part of a job, and returns whether more remains.
  using Step = std::function<bool()>;

  explicit ModelledDevice(const CpuSplit& cpus);
  ~ModelledDevice();

  // Both return when the job is done.
  void Prefill(Step step);
  void Decode(Step step);

  // For a step whose modelled time is longer than its work.
  void StayBusyUntil(Time end) const;

  // So far: the time in steps, and what its thread has cost.
  Duration BusyTime() const;
  Duration CpuTime();

 private:
  struct Job {
    Step step;
    std::promise<void> done;
  };

  void Submit(Step step, bool is_prefill);
  void Work();
  // Returns whether the job has ended.
  bool Advance(Job& job);

  const bool has_own_cpu_;
  std::atomic<Duration::rep> busy_ = 0;
  Mutex mutex_;
  Condition changed_;
  std::vector<Job> new_prefills_ ABSL_GUARDED_BY(mutex_);
  std::vector<Job> new_decodes_ ABSL_GUARDED_BY(mutex_);
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::thread thread_;
};

}  // namespace kvtier::bench::gate
