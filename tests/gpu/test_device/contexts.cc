#include <algorithm>
#include <atomic>
#include <cstring>
#include <mutex>
#include <sstream>

#include "tests/gpu/test_device/state.h"

namespace kvtier::gpu::test_device {
namespace {

thread_local std::array<int, 16> context_stack;
thread_local size_t context_depth = 0;
std::atomic<bool> faulted = false;

std::mutex setup_mutex;
std::array<bool, kGpuCount> has_context;  // The address of each is the context's handle.
std::array<int, kGpuCount> visible;
std::atomic<int> visible_count = 0;

char UuidByte(int gpu) { return static_cast<char>(0x11 * (gpu + 1)); }

bool IsNameOf(int gpu, const std::string& name) {
  std::string uuid = "GPU-xxxxxxxx-xxxx-xxxx-xxxx-xxxxxxxxxxxx";
  std::replace(uuid.begin(), uuid.end(), 'x', static_cast<char>('1' + gpu));
  return name == std::to_string(gpu) || (name.size() > 4 && uuid.starts_with(name));
}

// The list ends at the first name that is no GPU's, and a repeated name voids it.
int ListVisible() {
  const char* chosen = std::getenv("CUDA_VISIBLE_DEVICES");
  std::istringstream names(chosen == nullptr ? "0,1" : chosen);
  int count = 0;
  for (std::string name; std::getline(names, name, ',');) {
    int gpu = 0;
    while (gpu < kGpuCount && !IsNameOf(gpu, name)) ++gpu;
    if (gpu == kGpuCount) break;
    if (std::count(visible.begin(), visible.begin() + count, gpu) != 0) return 0;
    visible.at(count++) = gpu;
  }
  return count;
}

Result CheckOrdinal(int ordinal) {
  return visible_count == 0   ? kNotInitialized
         : GpuAt(ordinal) < 0 ? kInvalidDevice
                              : cuda::kSuccess;
}

}  // namespace

int GpuAt(int ordinal) {
  return ordinal >= 0 && ordinal < visible_count ? visible.at(ordinal) : -1;
}

int OrdinalOf(int gpu) {
  int ordinal = visible_count - 1;
  while (ordinal >= 0 && GpuAt(ordinal) != gpu) --ordinal;
  return ordinal;
}

int CurrentGpu() { return context_depth == 0 ? -1 : context_stack.at(context_depth - 1); }

void PushContext(int gpu) { context_stack.at(context_depth++) = gpu; }

void Fault() { faulted = true; }

Result StickyError() { return faulted ? kIllegalAddress : cuda::kSuccess; }

Result CheckContext() { return CurrentGpu() < 0 ? kInvalidContext : StickyError(); }

TEST_DEVICE_CALL cuInit(unsigned /*flags*/) {
  const std::lock_guard lock(setup_mutex);
  if (JoinMachine() && visible_count == 0) visible_count = ListVisible();
  return visible_count == 0 ? kNoDevice : cuda::kSuccess;
}

TEST_DEVICE_CALL cuDriverGetVersion(int* version) {
  *version = 13000;
  return cuda::kSuccess;
}

TEST_DEVICE_CALL cuGetErrorName(Result result, const char** name) {
  static constexpr std::pair<Result, const char*> kNames[] = {
      {cuda::kSuccess, "CUDA_SUCCESS"},
      {kInvalidValue, "CUDA_ERROR_INVALID_VALUE"},
      {cuda::kOutOfMemory, "CUDA_ERROR_OUT_OF_MEMORY"},
      {kNotInitialized, "CUDA_ERROR_NOT_INITIALIZED"},
      {kDeviceUnavailable, "CUDA_ERROR_DEVICE_UNAVAILABLE"},
      {kNoDevice, "CUDA_ERROR_NO_DEVICE"},
      {kInvalidDevice, "CUDA_ERROR_INVALID_DEVICE"},
      {kInvalidContext, "CUDA_ERROR_INVALID_CONTEXT"},
      {kInvalidPtx, "CUDA_ERROR_INVALID_PTX"},
      {kInvalidHandle, "CUDA_ERROR_INVALID_HANDLE"},
      {kNotFound, "CUDA_ERROR_NOT_FOUND"},
      {cuda::kNotReady, "CUDA_ERROR_NOT_READY"},
      {kIllegalAddress, "CUDA_ERROR_ILLEGAL_ADDRESS"},
      {kAlreadyRegistered, "CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED"},
      {kNotRegistered, "CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED"},
      {kNotSupported, "CUDA_ERROR_NOT_SUPPORTED"}};
  *name = nullptr;
  for (const auto& [known, text] : kNames) {
    if (known == result) *name = text;
  }
  return *name == nullptr ? kInvalidValue : cuda::kSuccess;
}

TEST_DEVICE_CALL cuDeviceGetCount(int* count) {
  *count = visible_count;
  return CheckOrdinal(0);
}

TEST_DEVICE_CALL cuDeviceGet(int* device, int ordinal) {
  *device = ordinal;
  return CheckOrdinal(ordinal);
}

TEST_DEVICE_CALL cuDeviceGetName(char* name, int size, int device) {
  std::strncpy(name, "test device", size);
  return CheckOrdinal(device);
}

TEST_DEVICE_CALL cuDeviceGetUuid_v2(cuda::Uuid* uuid, int device) {
  uuid->fill(UuidByte(GpuAt(device)));
  return CheckOrdinal(device);
}

// The numbers are those of CU_DEVICE_ATTRIBUTE_*.
TEST_DEVICE_CALL cuDeviceGetAttribute(int* value, int attribute, int device) {
  TEST_DEVICE_CHECK(CheckOrdinal(device));
  const std::pair<int, int> known[] = {
      {16, 8},                          // MULTIPROCESSOR_COUNT
      {20, IsOn("exclusive") ? 3 : 0},  // COMPUTE_MODE
      {75, 8},                          // COMPUTE_CAPABILITY_MAJOR
      {76, 0},                          // COMPUTE_CAPABILITY_MINOR
      {91, 0},                          // CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM
      {99, 1},                          // HOST_REGISTER_SUPPORTED
      {102, 1},                         // VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED
      {103, IsOn("wsl2") ? 0 : 1},      // HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED
      {134, 0}};                        // HOST_NUMA_ID
  for (const auto& [number, answer] : known) {
    if (number != attribute) continue;
    *value = answer;
    return cuda::kSuccess;
  }
  return kInvalidValue;
}

TEST_DEVICE_CALL cuDevicePrimaryCtxRetain(cuda::Context* context, int device) {
  TEST_DEVICE_CHECK(CheckOrdinal(device));
  TEST_DEVICE_CHECK(StickyError());
  const std::lock_guard lock(setup_mutex);
  bool& made = has_context.at(GpuAt(device));
  if (!made && !ClaimGpu(GpuAt(device))) return kDeviceUnavailable;
  made = true;
  *context = reinterpret_cast<cuda::Context>(&made);
  return cuda::kSuccess;
}

TEST_DEVICE_CALL cuCtxPushCurrent_v2(cuda::Context context) {
  if (context == nullptr) return kInvalidContext;
  PushContext(static_cast<int>(reinterpret_cast<bool*>(context) - has_context.data()));
  return cuda::kSuccess;
}

TEST_DEVICE_CALL cuThreadExchangeStreamCaptureMode(int* mode) {
  thread_local int current = 0;
  if (*mode < 0 || *mode > 2) return kInvalidValue;
  std::swap(*mode, current);
  return cuda::kSuccess;
}

TEST_DEVICE_CALL cuCtxPopCurrent_v2(cuda::Context* /*context*/) {
  if (context_depth == 0) return kInvalidContext;
  --context_depth;
  return cuda::kSuccess;
}

}  // namespace kvtier::gpu::test_device
