// A stand-in for libcuda.so.1, for tests only. It implements the calls that kvtier makes, across
// processes, and is stricter than a GPU where it can be:
//  - Every stream is a thread that delays its work at random, and a batch runs in random order.
//  - Device addresses fault if the host touches them.
//  - A copy outside mapped memory, or across two host registrations, is an error.
//
// It keeps its shared state in the directory $TEST_DEVICE_DIR. A file there named "stall-PID" holds
// back that process's streams, and one named "fail-PID" breaks its contexts as a GPU fault does.
// "unpinnable-PID" makes host registration fail.
#pragma once

#include <memory>
#include <string>

#include "gpu/cuda_api.h"

namespace kvtier::gpu::test_device {

using cuda::Result;

inline constexpr int kDeviceCount = 2;
inline constexpr Result kInvalidValue = 1;
inline constexpr Result kInvalidContext = 201;
inline constexpr Result kInvalidHandle = 400;
inline constexpr Result kIllegalAddress = 700;

// The ordinal of this thread's current context, or -1.
int CurrentDevice();
// Fails without a current context, and for good once the process has faulted.
Result CheckContext();
void Fault();
bool IsFlagged(const std::string& name);

// A file in the shared directory, which counts as allocated while any process has it open or
// mapped.
struct SharedFile {
  static std::shared_ptr<SharedFile> Create(const std::string& kind, size_t size);
  static std::shared_ptr<SharedFile> Open(const cuda::IpcHandle& handle, const std::string& kind);
  static std::shared_ptr<SharedFile> Adopt(int fd);
  static size_t AllocatedBytes(const std::string& kind);
  ~SharedFile();

  cuda::IpcHandle name{};
  int fd = -1;
  size_t size = 0;
};

// The host pointer for a range that the device may touch, or null. Only the copy engines, not
// kernels, may touch `pageable` host memory.
char* Resolve(Address address, size_t size, bool pageable);

}  // namespace kvtier::gpu::test_device

#define TEST_DEVICE_CALL extern "C" __attribute__((visibility("default"))) kvtier::gpu::cuda::Result
#define TEST_DEVICE_NEEDS_CONTEXT() \
  if (const Result failure = CheckContext(); failure != cuda::kSuccess) return failure
