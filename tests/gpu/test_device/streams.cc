// Streams, and the calls that order them: events and operations on words of memory.
#include "tests/gpu/test_device/streams.h"

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <set>
#include <thread>

namespace kvtier::gpu::test_device {
namespace {

using std::chrono::microseconds;

// Returns once `condition` holds or the process has faulted.
void Await(const std::function<bool()>& condition) {
  for (microseconds pause(50); StickyError() == cuda::kSuccess && !condition();) {
    std::this_thread::sleep_for(pause);
    pause = std::min(pause * 2, microseconds(2000));
  }
}

// When the unfinished work on each GPU's streams was queued.
struct Unfinished {
  std::mutex mutex;
  std::set<Moment> queued;
};

Unfinished& UnfinishedOn(int gpu) {
  static auto* const all = new std::array<Unfinished, kGpuCount>();
  return all->at(gpu);
}

// Deletes itself once it has been destroyed and has run out of work.
class Stream {
 public:
  Stream() {
    std::thread([this] {
      Run();
      delete this;
    }).detach();
  }

  void Destroy() { Push(nullptr); }

  void Push(std::function<void()> work) {
    const std::lock_guard lock(mutex_);
    queue_.push_back(std::move(work));
    ++pushed_;
    changed_.notify_all();
  }

  void Drain() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [this, target = pushed_] { return finished_ >= target; });
  }

  bool IsIdle() {
    const std::lock_guard lock(mutex_);
    return finished_ == pushed_;
  }

  const int gpu = CurrentGpu();

 private:
  void Run() {
    PushContext(gpu);
    for (std::unique_lock lock(mutex_);; ++finished_, changed_.notify_all()) {
      changed_.wait(lock, [this] { return !queue_.empty(); });
      const std::function<void()> work = std::move(queue_.front());
      queue_.pop_front();
      if (!work) return;
      lock.unlock();
      std::this_thread::sleep_for(microseconds(Random()() % 4 * 75));
      Await([] { return !IsOn("stall"); });
      if (IsOn("fail")) Fault();
      if (StickyError() == cuda::kSuccess) work();
      lock.lock();
    }
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::function<void()>> queue_;
  uint64_t pushed_ = 0;
  uint64_t finished_ = 0;
};

// Null if the stream belongs to another context.
Stream* StreamOf(cuda::Stream handle) {
  static std::array<std::once_flag, kGpuCount> created;
  static std::array<Stream*, kGpuCount> defaults;
  if (CurrentGpu() < 0) return nullptr;
  if (IsDefault(handle)) {
    std::call_once(created.at(CurrentGpu()), [] { defaults.at(CurrentGpu()) = new Stream(); });
    return defaults.at(CurrentGpu());
  }
  auto* stream = reinterpret_cast<Stream*>(handle);
  return stream->gpu == CurrentGpu() ? stream : nullptr;
}

struct Counters {
  std::atomic<uint64_t> recorded;
  std::atomic<uint64_t> reached;
};

struct Event {
  std::shared_ptr<Counters> counters;
  int gpu = CurrentGpu();
};

Event& EventOf(cuda::Event handle) { return *reinterpret_cast<Event*>(handle); }

uint32_t* WordAt(const WorkView& view, Address address, Use use) {
  return reinterpret_cast<uint32_t*>(view.Resolve(address, sizeof(uint32_t), use));
}

}  // namespace

std::minstd_rand& Random() {
  thread_local std::minstd_rand random(std::hash<std::thread::id>()(std::this_thread::get_id()));
  return random;
}

Result Enqueue(cuda::Stream handle, Work work) {
  TEST_DEVICE_CHECK(CheckContext());
  Stream* stream = StreamOf(handle);
  if (stream == nullptr) return kInvalidHandle;
  Unfinished& unfinished = UnfinishedOn(stream->gpu);
  const std::lock_guard lock(unfinished.mutex);
  const Moment queued = *unfinished.queued.insert(Now()).first;
  stream->Push([&unfinished, queued, work = std::move(work)] {
    work(queued);
    const std::lock_guard finishing(unfinished.mutex);
    unfinished.queued.erase(queued);
  });
  return cuda::kSuccess;
}

TEST_DEVICE_CALL cuStreamCreate(cuda::Stream* handle, unsigned /*flags*/) {
  TEST_DEVICE_CHECK(CheckContext());
  *handle = reinterpret_cast<cuda::Stream>(new Stream());
  return cuda::kSuccess;
}

TEST_DEVICE_CALL cuStreamDestroy_v2(cuda::Stream handle) {
  if (IsDefault(handle)) return kInvalidHandle;
  reinterpret_cast<Stream*>(handle)->Destroy();
  return StickyError();
}

TEST_DEVICE_CALL cuStreamSynchronize(cuda::Stream handle) {
  Stream* stream = StreamOf(handle);
  if (stream == nullptr) return CurrentGpu() < 0 ? kInvalidContext : kInvalidHandle;
  stream->Drain();
  return StickyError();
}

TEST_DEVICE_CALL cuCtxSynchronize() {
  TEST_DEVICE_CHECK(CheckContext());
  Await([&unfinished = UnfinishedOn(CurrentGpu()), now = Now()] {
    const std::lock_guard lock(unfinished.mutex);
    return unfinished.queued.empty() || *unfinished.queued.begin() > now;
  });
  return StickyError();
}

TEST_DEVICE_CALL cuStreamQuery(cuda::Stream handle) {
  Stream* stream = StreamOf(handle);
  const bool idle = stream != nullptr && stream->IsIdle();
  TEST_DEVICE_CHECK(CheckContext());
  return stream == nullptr ? kInvalidHandle : idle ? cuda::kSuccess : cuda::kNotReady;
}

TEST_DEVICE_CALL cuStreamWriteValue32_v2(cuda::Stream stream, Address address, uint32_t value,
                                         unsigned flags) {
  if (address % sizeof value != 0 || flags != 0) return kInvalidValue;
  return Enqueue(stream, [=](Moment queued) {
    const WorkView view(queued);
    if (uint32_t* word = WordAt(view, address, Use::kWrite)) std::atomic_ref(*word).store(value);
  });
}

// Only the default condition, a cyclic greater-or-equal.
TEST_DEVICE_CALL cuStreamWaitValue32_v2(cuda::Stream stream, Address address, uint32_t value,
                                        unsigned flags) {
  if (address % sizeof value != 0 || flags != 0) return kInvalidValue;
  return Enqueue(stream, [=](Moment queued) {
    Await([=] {
      const WorkView view(queued);
      uint32_t* word = WordAt(view, address, Use::kRead);
      return word != nullptr && static_cast<int32_t>(std::atomic_ref(*word).load() - value) >= 0;
    });
  });
}

TEST_DEVICE_CALL cuEventCreate(cuda::Event* handle, unsigned flags) {
  TEST_DEVICE_CHECK(CheckContext());
  if ((flags & ~(cuda::kEventBlockingSync | cuda::kEventDisableTiming)) != 0) return kNotSupported;
  *handle = reinterpret_cast<cuda::Event>(new Event{std::make_shared<Counters>()});
  return cuda::kSuccess;
}

TEST_DEVICE_CALL cuEventDestroy_v2(cuda::Event handle) {
  delete &EventOf(handle);
  return StickyError();
}

TEST_DEVICE_CALL cuEventRecord(cuda::Event handle, cuda::Stream stream) {
  TEST_DEVICE_CHECK(CheckContext());
  if (EventOf(handle).gpu != CurrentGpu() || StreamOf(stream) == nullptr) return kInvalidHandle;
  const std::shared_ptr<Counters> counters = EventOf(handle).counters;
  return Enqueue(stream, [counters, number = ++counters->recorded](Moment /*queued*/) {
    counters->reached = std::max(counters->reached.load(), number);
  });
}

TEST_DEVICE_CALL cuEventQuery(cuda::Event handle) {
  const Counters& counters = *EventOf(handle).counters;
  const bool done = counters.reached >= counters.recorded;
  TEST_DEVICE_CHECK(CheckContext());
  return done ? cuda::kSuccess : cuda::kNotReady;
}

TEST_DEVICE_CALL cuEventSynchronize(cuda::Event handle) {
  Await([&] { return cuEventQuery(handle) != cuda::kNotReady; });
  return CheckContext();
}

TEST_DEVICE_CALL cuStreamWaitEvent(cuda::Stream stream, cuda::Event handle, unsigned /*flags*/) {
  const std::shared_ptr<Counters> counters = EventOf(handle).counters;
  return Enqueue(stream, [counters, number = counters->recorded.load()](Moment /*queued*/) {
    Await([&] { return counters->reached >= number; });
  });
}

}  // namespace kvtier::gpu::test_device
