// A stand-in for libcuda.so.1, for tests only. It implements the calls that kvtier makes, across
// processes, and behaves like the least forgiving machine that CUDA's documentation allows:
//  - Every stream is a thread that delays its work at random, and a batch runs in random order.
//  - Device addresses crash the host if it touches them, and belong to one GPU.
//  - Registered host memory has a device address that differs from its host address. Only
//    cuMemcpyAsync takes its host address, or pageable memory. Registrations may not overlap.
//  - Work faults if it names any other address, crosses from one registration to the next, writes
//    to a read-only mapping, or finds its memory unmapped. The error is sticky: from then on the
//    process gets it from every call but those that list GPUs and push or pop a context.
//  - A classic IPC handle opens only for the exporter's user. An exported fd works for anyone.
//    There are no interprocess events.
//  - There are two GPUs of 4 GiB. CUDA_VISIBLE_DEVICES selects and orders them, by index or UUID.
//
// Processes that share the directory $TEST_DEVICE_DIR share a machine, whatever their users and
// namespaces; cuInit opens the directory to all users. A process goes by its PID, and also by
// $TEST_DEVICE_NAME if that is set, which a process in a PID namespace of its own needs.
//
// A switch is on for the machine while the directory holds a file of its name, and for one process
// while it holds "SWITCH-PID" or "SWITCH-NAME", or if the comma-separated $TEST_DEVICE_SWITCHES
// lists it:
//   stall       Streams start no more work.
//   fail        The next work on any stream faults.
//   lossy       Each batch copy and each kernel silently leaves out one piece.
//   unpinnable  Host registration fails.
//   full        Device allocations fail for lack of memory.
//   wsl2        Device memory can be neither exported nor imported, by handle or by fd.
//   exclusive   The compute mode is exclusive-process: a GPU gives no second process a context.
//
// A process that makes a context on GPU N, as the machine counts them, leaves the file
// "contextN-NAME", or "contextN-PID" if it has no name.
#pragma once

#include <memory>
#include <shared_mutex>
#include <string>
#include <string_view>

#include "gpu/cuda_api.h"

namespace kvtier::gpu::test_device {

using cuda::Result;

inline constexpr int kGpuCount = 2;
inline constexpr size_t kGpuBytes = size_t{4} << 30;

inline constexpr Result kInvalidValue = 1;
inline constexpr Result kNotInitialized = 3;
inline constexpr Result kDeviceUnavailable = 46;
inline constexpr Result kNoDevice = 100;
inline constexpr Result kInvalidDevice = 101;
inline constexpr Result kInvalidContext = 201;
inline constexpr Result kInvalidPtx = 218;
inline constexpr Result kInvalidHandle = 400;
inline constexpr Result kNotFound = 500;
inline constexpr Result kIllegalAddress = 700;
inline constexpr Result kAlreadyRegistered = 712;
inline constexpr Result kNotRegistered = 713;
inline constexpr Result kNotSupported = 801;

// machine.cc: what processes share.

bool IsOn(std::string_view switch_name);
// False without a directory.
bool JoinMachine();
// Once for each GPU. False if the compute mode keeps this process out.
bool ClaimGpu(int gpu);
size_t AllocatedBytes(int gpu);

// Device memory: a file in the directory, allocated while any process has it open or mapped.
struct MemoryFile {
  // Each gives null where the driver refuses.
  static std::shared_ptr<MemoryFile> Create(int gpu, size_t size);
  static std::shared_ptr<MemoryFile> Open(const cuda::IpcHandle& handle);
  static std::shared_ptr<MemoryFile> Adopt(int fd);
  ~MemoryFile();

  cuda::IpcHandle name{};
  int fd = -1;
  size_t size = 0;
  int gpu = -1;
};

// contexts.cc. A "gpu" is the machine's index, and an "ordinal" is this process's.

// These give -1 for none.
int GpuAt(int ordinal);
int OrdinalOf(int gpu);
int CurrentGpu();
void PushContext(int gpu);

void Fault();
Result StickyError();
// Also fails without a current context.
Result CheckContext();

// address_space.cc

// Orders mappings and queued work: work may use only what was mapped before it was queued.
using Moment = uint64_t;
Moment Now();

enum class Use { kRead, kWrite };

// The address space as work on the current GPU sees it. Nothing is unmapped while a view lives.
class WorkView {
 public:
  // Only cuMemcpyAsync `takes_host_addresses`.
  explicit WorkView(Moment queued, bool takes_host_addresses = false);

  // The host pointer for a range. Faults, and gives null, if the work may not touch the range.
  char* Resolve(Address address, size_t size, Use use) const;

 private:
  Moment queued_;
  bool takes_host_addresses_;
  std::shared_lock<std::shared_mutex> lock_;
};

}  // namespace kvtier::gpu::test_device

#define TEST_DEVICE_CALL extern "C" __attribute__((visibility("default"))) kvtier::gpu::cuda::Result
#define TEST_DEVICE_CHECK(result) \
  if (const Result failure = (result); failure != cuda::kSuccess) return failure
