#include "bench/gate/modelled_device.h"

#include <pthread.h>

#include <list>

namespace kvtier::bench::gate {

ModelledDevice::ModelledDevice(const CpuSplit& cpus) : has_own_cpu_(cpus.engine_cpus > 0) {
  const CpuScope scope(cpus.engine);
  thread_ = std::thread([this] { Work(); });
}

ModelledDevice::~ModelledDevice() {
  {
    const Lock lock(mutex_);
    stopping_ = true;
  }
  changed_.NotifyOne();
  thread_.join();
}

void ModelledDevice::Prefill(Step step) { Submit(std::move(step), true); }
void ModelledDevice::Decode(Step step) { Submit(std::move(step), false); }

void ModelledDevice::Submit(Step step, bool is_prefill) {
  Job job{std::move(step)};
  const std::future<void> done = job.done.get_future();
  {
    const Lock lock(mutex_);
    (is_prefill ? new_prefills_ : new_decodes_).push_back(std::move(job));
  }
  changed_.NotifyOne();
  done.wait();
}

// A CPU that has slept is slow on its next decode step, which would count against arms that miss.
void ModelledDevice::StayBusyUntil(Time end) const {
  if (!has_own_cpu_) std::this_thread::sleep_until(end);
  while (Clock::now() < end) {
  }
}

Duration ModelledDevice::BusyTime() const { return Duration(busy_.load()); }

Duration ModelledDevice::CpuTime() {
  clockid_t clock{};
  timespec time{};
  if (pthread_getcpuclockid(thread_.native_handle(), &clock) == 0) clock_gettime(clock, &time);
  return std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec);
}

void ModelledDevice::Work() {
  std::list<Job> prefills;
  std::list<Job> decodes;
  while (true) {
    {
      const Lock lock(mutex_);
      for (Job& job : std::exchange(new_prefills_, {})) prefills.push_back(std::move(job));
      for (Job& job : std::exchange(new_decodes_, {})) decodes.push_back(std::move(job));
      if (stopping_) return;
      if (prefills.empty() && decodes.empty()) changed_.Wait(mutex_);
    }
    decodes.remove_if([this](Job& job) { return Advance(job); });
    if (!prefills.empty() && Advance(prefills.front())) prefills.pop_front();
  }
}

bool ModelledDevice::Advance(Job& job) {
  const Time start = Clock::now();
  const bool more = job.step();
  busy_ += (Clock::now() - start).count();
  if (!more) job.done.set_value();
  return !more;
}

}  // namespace kvtier::bench::gate
