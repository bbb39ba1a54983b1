// What this process has mapped, by the address at which a GPU sees it.
#pragma once

#include <mutex>

#include "tests/gpu/test_device/state.h"

namespace kvtier::gpu::test_device {

// Each makes a host address non-canonical, so that the host cannot use it.
inline constexpr Address kDeviceBit = Address{1} << 56;
inline constexpr Address kRegisteredBit = Address{1} << 57;

inline constexpr int kEveryGpu = -1;
inline constexpr int kAccessRead = 1;

enum class Kind { kAllocated, kOpened, kChunk, kHostAllocated, kRegistered };

struct Physical {
  std::shared_ptr<MemoryFile> file;
  bool shareable = false;
  uint64_t id = Now();
};

struct Span {
  Address start;
  size_t size;
  Kind kind;
  int gpu;
  Physical physical;
  int access = cuda::kAccessReadWrite;
  int references = 1;
  Moment mapped = Now();
};

// Holds the address space alone while it lives.
class Spans {
 public:
  Spans();

  // The span that holds `address`, or null.
  Span* At(Address address);
  Span* At(Address address, Kind kind);
  Span* StartingAt(Address address, Kind kind);
  Span* OpenedFrom(const cuda::IpcHandle& handle);
  bool Overlap(Address start, size_t size);
  void Add(Span span);
  void Remove(const Span& span);

 private:
  std::unique_lock<std::shared_mutex> lock_;
};

inline char* OnHost(Address address) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  return reinterpret_cast<char*>(address & ~(kDeviceBit | kRegisteredBit));
}

}  // namespace kvtier::gpu::test_device
