// The part of the CUDA driver's interface that kvtier calls. It is declared here and resolved at
// run time, so that one binary builds without the toolkit and runs without a driver. Where the
// toolkit is present, cuda_api_check.cc holds these declarations against its headers.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "absl/status/statusor.h"

namespace kvtier::gpu {

// Device or host memory, in the unified address space.
using Address = uint64_t;

namespace cuda {

using Result = int;
using Context = struct ContextTag*;
using Stream = struct StreamTag*;
using Event = struct EventTag*;
using Module = struct ModuleTag*;
using Function = struct FunctionTag*;
using Physical = uint64_t;  // A VMM allocation.
using Uuid = std::array<char, 16>;
using IpcHandle = std::array<char, 64>;

inline constexpr Result kSuccess = 0;
inline constexpr Result kOutOfMemory = 2;
inline constexpr Result kNotReady = 600;

inline constexpr unsigned kStreamNonBlocking = 1;
inline constexpr unsigned kEventBlockingSync = 1;
inline constexpr unsigned kEventDisableTiming = 2;
inline constexpr unsigned kIpcLazyEnablePeerAccess = 1;
inline constexpr unsigned kHostPortable = 1;
inline constexpr unsigned kHostDeviceMap = 2;
inline constexpr unsigned kWaitUntilReached = 0;

inline constexpr int kCaptureRelaxed = 2;
inline constexpr int kDeviceComputeMode = 20;
inline constexpr int kDeviceHostNumaId = 134;  // Since CUDA 12.2.
inline constexpr int kComputeModeShared = 0;

inline constexpr int kPointerMemoryType = 2;
inline constexpr int kPointerDeviceOrdinal = 9;
inline constexpr int kPointerIsLegacyIpcCapable = 10;
inline constexpr int kPointerMappingSize = 18;
inline constexpr int kPointerMappingBase = 19;
inline constexpr int kPointerBlockId = 20;
inline constexpr unsigned kMemoryTypeDevice = 2;

inline constexpr int kHandleTypeFd = 1;
inline constexpr int kLocationDevice = 1;
inline constexpr int kAllocationPinned = 1;
inline constexpr int kAccessRead = 1;
inline constexpr int kAccessReadWrite = 3;
inline constexpr int kSourceAccessInStreamOrder = 1;
inline constexpr unsigned kCopyPrefersOverlapWithCompute = 1;

struct Location {
  int type = 0;
  int id = 0;
};

struct Access {
  Location location;
  int flags = kAccessReadWrite;
};

struct AllocationProperties {
  int type = kAllocationPinned;
  int handle_types = 0;
  Location location;
  void* windows_only = nullptr;
  std::array<unsigned char, 8> flags{};
};

struct CopyAttributes {
  int source_access = kSourceAccessInStreamOrder;
  Location source_hint;
  Location target_hint;
  unsigned flags = 0;
};

// X(name, version suffix of the driver's symbol, parameters...)
#define KVTIER_CUDA_FUNCTIONS(X)                                                          \
  X(Init, , unsigned)                                                                     \
  X(DriverGetVersion, , int*)                                                             \
  X(GetErrorName, , Result, const char**)                                                 \
  X(DeviceGetCount, , int*)                                                               \
  X(DeviceGet, , int*, int)                                                               \
  X(DeviceGetName, , char*, int, int)                                                     \
  X(DeviceGetUuid, _v2, Uuid*, int)                                                       \
  X(DeviceGetAttribute, , int*, int, int)                                                 \
  X(DevicePrimaryCtxRetain, , Context*, int)                                              \
  X(CtxPushCurrent, _v2, Context)                                                         \
  X(CtxPopCurrent, _v2, Context*)                                                         \
  X(ThreadExchangeStreamCaptureMode, , int*)                                              \
  X(MemAlloc, _v2, Address*, size_t)                                                      \
  X(MemFree, _v2, Address)                                                                \
  X(MemGetInfo, _v2, size_t*, size_t*)                                                    \
  X(MemGetAddressRange, _v2, Address*, size_t*, Address)                                  \
  X(PointerGetAttribute, , void*, int, Address)                                           \
  X(MemHostAlloc, , void**, size_t, unsigned)                                             \
  X(MemFreeHost, , void*)                                                                 \
  X(MemHostRegister, _v2, void*, size_t, unsigned)                                        \
  X(MemHostUnregister, , void*)                                                           \
  X(MemHostGetDevicePointer, _v2, Address*, void*, unsigned)                              \
  X(IpcGetMemHandle, , IpcHandle*, Address)                                               \
  X(IpcOpenMemHandle, _v2, Address*, IpcHandle, unsigned)                                 \
  X(IpcCloseMemHandle, , Address)                                                         \
  X(MemGetAllocationGranularity, , size_t*, const AllocationProperties*, int)             \
  X(MemCreate, , Physical*, size_t, const AllocationProperties*, uint64_t)                \
  X(MemRelease, , Physical)                                                               \
  X(MemRetainAllocationHandle, , Physical*, void*)                                        \
  X(MemExportToShareableHandle, , void*, Physical, int, uint64_t)                         \
  X(MemImportFromShareableHandle, , Physical*, void*, int)                                \
  X(MemAddressReserve, , Address*, size_t, size_t, Address, uint64_t)                     \
  X(MemAddressFree, , Address, size_t)                                                    \
  X(MemMap, , Address, size_t, size_t, Physical, uint64_t)                                \
  X(MemUnmap, , Address, size_t)                                                          \
  X(MemSetAccess, , Address, size_t, const Access*, size_t)                               \
  X(EventCreate, , Event*, unsigned)                                                      \
  X(EventDestroy, _v2, Event)                                                             \
  X(EventRecord, , Event, Stream)                                                         \
  X(EventQuery, , Event)                                                                  \
  X(EventSynchronize, , Event)                                                            \
  X(StreamCreate, , Stream*, unsigned)                                                    \
  X(StreamDestroy, _v2, Stream)                                                           \
  X(StreamSynchronize, , Stream)                                                          \
  X(StreamQuery, , Stream)                                                                \
  X(StreamWriteValue32, _v2, Stream, Address, uint32_t, unsigned)                         \
  X(StreamWaitValue32, _v2, Stream, Address, uint32_t, unsigned)                          \
  X(MemcpyAsync, , Address, Address, size_t, Stream)                                      \
  X(ModuleLoadData, , Module*, const void*)                                               \
  X(ModuleUnload, , Module)                                                               \
  X(ModuleGetFunction, , Function*, Module, const char*)                                  \
  X(LaunchKernel, , Function, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, \
    unsigned, Stream, void**, void**)

struct Api {
#define KVTIER_DECLARE(name, suffix, ...) \
  Result (*name)(__VA_ARGS__) = nullptr;  // NOLINT(bugprone-macro-parentheses)
  KVTIER_CUDA_FUNCTIONS(KVTIER_DECLARE)
#undef KVTIER_DECLARE

  // From CUDA 13.0 and 12.8; null where the driver is older.
  Result (*MemcpyBatchAsync_v2)(Address*, Address*, size_t*, size_t, CopyAttributes*, size_t*,
                                size_t, Stream) = nullptr;
  Result (*MemcpyBatchAsync_v1)(Address*, Address*, size_t*, size_t, CopyAttributes*, size_t*,
                                size_t, size_t*, Stream) = nullptr;
};

// Loads and initialises the driver at the first call, or says why it cannot.
absl::Status Load();
// Only after Load has succeeded.
const Api& api();
absl::Status Check(Result result, const char* function);

}  // namespace cuda
}  // namespace kvtier::gpu

// Calls the driver and gives an absl::Status.
#define KVTIER_CUDA(function, ...) \
  ::kvtier::gpu::cuda::Check(::kvtier::gpu::cuda::api().function(__VA_ARGS__), "cu" #function)
