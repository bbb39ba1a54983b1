// Fails to compile if cuda_api.h disagrees with the toolkit's headers.
#include <cuda.h>
#include <cudaTypedefs.h>

#include <string_view>
#include <type_traits>

#include "gpu/cuda_api.h"

namespace kvtier::gpu::cuda {
namespace {

// Whether two types are passed alike: the same size and kind, and so on through pointers. A pointer
// to one of the driver's opaque types counts as a handle.
// NOLINTBEGIN(bugprone-sizeof-expression): the size of a pointer is meant.
template <typename Ours, typename Theirs>
constexpr bool Alike() {
  if constexpr (std::is_void_v<Ours> || std::is_void_v<Theirs>) {
    return std::is_void_v<Ours> && std::is_void_v<Theirs>;
  } else if constexpr (
      !requires { sizeof(Ours); } || !requires { sizeof(Theirs); }) {
    return !requires { sizeof(Ours); }
    &&!requires { sizeof(Theirs); };
  } else if constexpr (std::is_pointer_v<Ours> && std::is_pointer_v<Theirs>) {
    return Alike<std::remove_pointer_t<Ours>, std::remove_pointer_t<Theirs>>();
  } else {
    return sizeof(Ours) == sizeof(Theirs) && std::is_pointer_v<Ours> == std::is_pointer_v<Theirs> &&
           std::is_class_v<Ours> == std::is_class_v<Theirs>;
  }
}

// NOLINTEND(bugprone-sizeof-expression)

template <typename... Ours, typename... Theirs>
constexpr bool SameCall(Result (*)(Ours...), CUresult (*)(Theirs...)) {
  return (Alike<Ours, Theirs>() && ...);
}

constexpr Api kApi;

#define KVTIER_TEXT(name) #name
#define KVTIER_EXPANDED(name) std::string_view(KVTIER_TEXT(name))
// The header maps each plain name to the symbol that has its current meaning. Before CUDA 13 it
// left cuDeviceGetUuid on the version that cannot tell MIG instances apart.
#define KVTIER_CHECK(name, suffix, ...)                              \
  static_assert(SameCall(kApi.name, decltype(&cu##name##suffix){})); \
  static_assert(CUDA_VERSION < 13000 || KVTIER_EXPANDED(cu##name) == "cu" #name #suffix);
KVTIER_CUDA_FUNCTIONS(KVTIER_CHECK)

static_assert(kSuccess == CUDA_SUCCESS && kOutOfMemory == CUDA_ERROR_OUT_OF_MEMORY &&
              kNotReady == CUDA_ERROR_NOT_READY);
static_assert(kStreamNonBlocking == CU_STREAM_NON_BLOCKING);
static_assert(kEventBlockingSync == CU_EVENT_BLOCKING_SYNC &&
              kEventDisableTiming == CU_EVENT_DISABLE_TIMING);
static_assert(kWaitUntilReached == CU_STREAM_WAIT_VALUE_GEQ);
static_assert(kDeviceComputeMode == CU_DEVICE_ATTRIBUTE_COMPUTE_MODE &&
              kComputeModeShared == CU_COMPUTEMODE_DEFAULT);
static_assert(kDeviceHostNumaId == CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID);
static_assert(kCaptureRelaxed == CU_STREAM_CAPTURE_MODE_RELAXED);
static_assert(kAccessRead == CU_MEM_ACCESS_FLAGS_PROT_READ);
static_assert(kIpcLazyEnablePeerAccess == CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
static_assert(kHostPortable == CU_MEMHOSTREGISTER_PORTABLE &&
              kHostDeviceMap == CU_MEMHOSTREGISTER_DEVICEMAP);
static_assert(kHostPortable == CU_MEMHOSTALLOC_PORTABLE &&
              kHostDeviceMap == CU_MEMHOSTALLOC_DEVICEMAP);
static_assert(kPointerMemoryType == CU_POINTER_ATTRIBUTE_MEMORY_TYPE &&
              kMemoryTypeDevice == CU_MEMORYTYPE_DEVICE);
static_assert(kPointerBlockId == CU_POINTER_ATTRIBUTE_MEMORY_BLOCK_ID);
static_assert(kPointerDeviceOrdinal == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL);
static_assert(kPointerIsLegacyIpcCapable == CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE);
static_assert(kPointerMappingSize == CU_POINTER_ATTRIBUTE_MAPPING_SIZE &&
              kPointerMappingBase == CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR);
static_assert(kHandleTypeFd == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR &&
              kLocationDevice == CU_MEM_LOCATION_TYPE_DEVICE);
static_assert(kAllocationPinned == CU_MEM_ALLOCATION_TYPE_PINNED &&
              kAccessReadWrite == CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
static_assert(offsetof(Location, id) == offsetof(CUmemLocation, id));
static_assert(offsetof(Access, flags) == offsetof(CUmemAccessDesc, flags));
static_assert(offsetof(AllocationProperties, handle_types) ==
              offsetof(CUmemAllocationProp, requestedHandleTypes));
static_assert(offsetof(AllocationProperties, location) == offsetof(CUmemAllocationProp, location));

#if CUDA_VERSION >= 12080
static_assert(SameCall(kApi.MemcpyBatchAsync_v1, PFN_cuMemcpyBatchAsync_v12080{}));
static_assert(kSourceAccessInStreamOrder == CU_MEMCPY_SRC_ACCESS_ORDER_STREAM);
static_assert(kCopyPrefersOverlapWithCompute == CU_MEMCPY_FLAG_PREFER_OVERLAP_WITH_COMPUTE);
static_assert(offsetof(CopyAttributes, flags) == offsetof(CUmemcpyAttributes, flags));
#endif
#if CUDA_VERSION >= 13000
static_assert(SameCall(kApi.MemcpyBatchAsync_v2, &cuMemcpyBatchAsync_v2));
#endif

}  // namespace
}  // namespace kvtier::gpu::cuda
