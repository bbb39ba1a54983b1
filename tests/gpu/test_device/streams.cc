#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <cstring>
#include <deque>
#include <functional>
#include <mutex>
#include <random>
#include <thread>
#include <vector>

#include "gpu/copy_kernel.h"
#include "tests/gpu/test_device/state.h"

namespace kvtier::gpu::test_device {

extern "C" Result cuDevicePrimaryCtxRetain(cuda::Context* context, int device);
extern "C" Result cuCtxPushCurrent_v2(cuda::Context context);

namespace {

void Pause() { std::this_thread::sleep_for(std::chrono::microseconds(50)); }

std::minstd_rand& Random() {
  thread_local std::minstd_rand random(std::hash<std::thread::id>()(std::this_thread::get_id()));
  return random;
}

class Stream {
 public:
  Stream() : thread_([this] { Run(); }) {}
  ~Stream() {
    Push(nullptr);
    thread_.join();
  }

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

  const int device = CurrentDevice();

 private:
  void Run() {
    cuda::Context context = nullptr;
    cuDevicePrimaryCtxRetain(&context, device);
    cuCtxPushCurrent_v2(context);
    for (std::unique_lock lock(mutex_);; ++finished_, changed_.notify_all()) {
      changed_.wait(lock, [this] { return !queue_.empty(); });
      const std::function<void()> work = std::move(queue_.front());
      queue_.pop_front();
      if (!work) return;
      lock.unlock();
      for (size_t pauses = Random()() % 4; pauses > 0; --pauses) Pause();
      while (IsFlagged("stall")) Pause();
      if (IsFlagged("fail")) Fault();
      work();
      lock.lock();
    }
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::function<void()>> queue_;
  uint64_t pushed_ = 0;
  uint64_t finished_ = 0;
  std::thread thread_;
};

// Null if the stream belongs to another context.
Stream* StreamOf(cuda::Stream handle) {
  static std::array<std::once_flag, kDeviceCount> created;
  static std::array<Stream*, kDeviceCount> defaults;
  if (handle == nullptr)
    std::call_once(created.at(CurrentDevice()),
                   [] { defaults.at(CurrentDevice()) = new Stream(); });
  Stream* stream =
      handle == nullptr ? defaults.at(CurrentDevice()) : reinterpret_cast<Stream*>(handle);
  return stream->device == CurrentDevice() ? stream : nullptr;
}

Result Enqueue(cuda::Stream handle, std::function<void()> work) {
  TEST_DEVICE_NEEDS_CONTEXT();
  Stream* stream = StreamOf(handle);
  if (stream == nullptr) return kInvalidHandle;
  stream->Push(std::move(work));
  return cuda::kSuccess;
}

struct Counters {
  std::atomic<uint64_t> recorded;
  std::atomic<uint64_t> reached;
};

struct Event {
  std::shared_ptr<Counters> counters;
  cuda::IpcHandle name{};
  int device = CurrentDevice();
};

Event& EventOf(cuda::Event handle) { return *reinterpret_cast<Event*>(handle); }

Result NewEvent(cuda::Event* handle, const std::shared_ptr<SharedFile>& file) {
  if (!file) return kInvalidHandle;
  void* mapped = mmap(nullptr, sizeof(Counters), PROT_READ | PROT_WRITE, MAP_SHARED, file->fd, 0);
  const auto unmap = [](Counters* counters) { munmap(counters, sizeof(Counters)); };
  *handle =
      reinterpret_cast<cuda::Event>(new Event{{static_cast<Counters*>(mapped), unmap}, file->name});
  return cuda::kSuccess;
}

// Checked both when a copy is queued and when it runs, by when its memory may have been unmapped.
bool IsLegal(const Piece& piece, bool pageable) {
  return Resolve(piece.to, piece.size, pageable) != nullptr &&
         Resolve(piece.from, piece.size, pageable) != nullptr;
}

Result EnqueueCopies(cuda::Stream stream, std::vector<Piece> pieces) {
  TEST_DEVICE_NEEDS_CONTEXT();
  if (!std::all_of(pieces.begin(), pieces.end(),
                   [](const Piece& piece) { return IsLegal(piece, true); }))
    return kInvalidValue;
  std::shuffle(pieces.begin(), pieces.end(), Random());
  return Enqueue(stream, [pieces = std::move(pieces)] {
    for (const Piece& piece : pieces) {
      if (!IsLegal(piece, true)) Fault();
      if (CheckContext() != cuda::kSuccess) return;
      std::memcpy(Resolve(piece.to, piece.size, true), Resolve(piece.from, piece.size, true),
                  piece.size);
    }
  });
}

void RunKernel(Address list, unsigned count, unsigned threads) {
  const auto* listed = reinterpret_cast<const Piece*>(Resolve(list, count * sizeof(Piece), false));
  if (listed == nullptr) return Fault();
  std::vector<Piece> pieces(listed, listed + count);
  for (Piece& piece : pieces) {
    if (!IsLegal(piece, false)) return Fault();
    for (uint64_t* address : {&piece.to, &piece.from})
      *address = reinterpret_cast<uint64_t>(Resolve(*address, piece.size, false));
  }
  for (unsigned thread = threads; thread-- > 0 && CheckContext() == cuda::kSuccess;)
    CopyPieces(pieces.data(), count, thread, threads);
}

}  // namespace

TEST_DEVICE_CALL cuStreamCreate(cuda::Stream* handle, unsigned /*flags*/) {
  TEST_DEVICE_NEEDS_CONTEXT();
  *handle = reinterpret_cast<cuda::Stream>(new Stream());
  return cuda::kSuccess;
}

TEST_DEVICE_CALL cuStreamDestroy_v2(cuda::Stream handle) {
  delete reinterpret_cast<Stream*>(handle);
  return cuda::kSuccess;
}

TEST_DEVICE_CALL cuStreamSynchronize(cuda::Stream handle) {
  Stream* stream = CurrentDevice() < 0 ? nullptr : StreamOf(handle);
  if (stream == nullptr) return kInvalidHandle;
  stream->Drain();
  return CheckContext();
}

TEST_DEVICE_CALL cuEventCreate(cuda::Event* handle, unsigned flags) {
  TEST_DEVICE_NEEDS_CONTEXT();
  if ((flags & cuda::kEventInterprocess) == 0) {
    *handle = reinterpret_cast<cuda::Event>(new Event{std::make_shared<Counters>()});
    return cuda::kSuccess;
  }
  return (flags & cuda::kEventDisableTiming) == 0
             ? kInvalidValue
             : NewEvent(handle, SharedFile::Create("event", sizeof(Counters)));
}

TEST_DEVICE_CALL cuEventDestroy_v2(cuda::Event handle) {
  delete &EventOf(handle);
  return cuda::kSuccess;
}

TEST_DEVICE_CALL cuIpcGetEventHandle(cuda::IpcHandle* out, cuda::Event handle) {
  *out = EventOf(handle).name;
  return out->front() == '\0' ? kInvalidHandle : cuda::kSuccess;
}

TEST_DEVICE_CALL cuIpcOpenEventHandle(cuda::Event* handle, cuda::IpcHandle name) {
  TEST_DEVICE_NEEDS_CONTEXT();
  return NewEvent(handle, SharedFile::Open(name, "event"));
}

TEST_DEVICE_CALL cuEventRecord(cuda::Event handle, cuda::Stream stream) {
  TEST_DEVICE_NEEDS_CONTEXT();
  if (EventOf(handle).device != CurrentDevice() || StreamOf(stream) == nullptr)
    return kInvalidHandle;
  const std::shared_ptr<Counters> counters = EventOf(handle).counters;
  return Enqueue(stream, [counters, number = ++counters->recorded] {
    counters->reached = std::max(counters->reached.load(), number);
  });
}

TEST_DEVICE_CALL cuEventQuery(cuda::Event handle) {
  const Counters& counters = *EventOf(handle).counters;
  const bool done = counters.reached >= counters.recorded;
  TEST_DEVICE_NEEDS_CONTEXT();
  return done ? cuda::kSuccess : cuda::kNotReady;
}

TEST_DEVICE_CALL cuEventSynchronize(cuda::Event handle) {
  while (cuEventQuery(handle) == cuda::kNotReady) Pause();
  return CheckContext();
}

TEST_DEVICE_CALL cuStreamWaitEvent(cuda::Stream stream, cuda::Event handle, unsigned /*flags*/) {
  const std::shared_ptr<Counters> counters = EventOf(handle).counters;
  return Enqueue(stream, [counters, number = counters->recorded.load()] {
    while (counters->reached < number) Pause();
  });
}

TEST_DEVICE_CALL cuMemcpyAsync(Address to, Address from, size_t size, cuda::Stream stream) {
  return EnqueueCopies(stream, {{to, from, size}});
}

TEST_DEVICE_CALL cuMemcpyBatchAsync_v2(const Address* to, const Address* from, const size_t* sizes,
                                       size_t count, const cuda::CopyAttributes* attributes,
                                       const size_t* first_pieces, size_t attribute_count,
                                       cuda::Stream stream) {
  if (stream == nullptr || attribute_count == 0 || attribute_count > count ||
      first_pieces[0] != 0 || attributes->source_access == 0)
    return kInvalidValue;
  std::vector<Piece> pieces(count);
  for (size_t i = 0; i < count; ++i) pieces[i] = {to[i], from[i], sizes[i]};
  return EnqueueCopies(stream, std::move(pieces));
}

TEST_DEVICE_CALL cuModuleLoadData(cuda::Module* /*module*/, const void* image) {
  TEST_DEVICE_NEEDS_CONTEXT();
  return std::memcmp(image, "\x50\xed\x55\xba", 4) == 0 ? cuda::kSuccess
                                                        : kInvalidValue;  // A fat binary.
}

TEST_DEVICE_CALL cuModuleUnload(cuda::Module /*module*/) { return cuda::kSuccess; }

TEST_DEVICE_CALL cuModuleGetFunction(cuda::Function* /*function*/, cuda::Module /*module*/,
                                     const char* name) {
  return std::strcmp(name, kCopyKernelName) == 0 ? cuda::kSuccess : kInvalidValue;
}

TEST_DEVICE_CALL cuLaunchKernel(cuda::Function /*function*/, unsigned blocks, unsigned /*y*/,
                                unsigned /*z*/, unsigned threads, unsigned /*y*/, unsigned /*z*/,
                                unsigned /*shared_bytes*/, cuda::Stream stream, void** arguments,
                                void** /*extra*/) {
  return Enqueue(stream, [list = *static_cast<Address*>(arguments[0]),
                          count = *static_cast<unsigned*>(arguments[1]),
                          total = blocks * threads] { RunKernel(list, count, total); });
}

}  // namespace kvtier::gpu::test_device
