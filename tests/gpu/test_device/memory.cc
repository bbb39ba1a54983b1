// Classic device allocations, their IPC handles, and pinned host memory.
#include <sys/mman.h>

#include <cstring>

#include "tests/gpu/test_device/address_space.h"

namespace kvtier::gpu::test_device {
namespace {

Address MapFile(Spans& spans, const std::shared_ptr<MemoryFile>& file, Kind kind) {
  const Address address =
      reinterpret_cast<Address>(
          mmap(nullptr, file->size, PROT_READ | PROT_WRITE, MAP_SHARED, file->fd, 0)) |
      kDeviceBit;
  spans.Add({address, file->size, kind, file->gpu, {file}});
  return address;
}

Result Unmap(Address address, Kind kind) {
  Spans spans;
  Span* span = spans.StartingAt(address, kind);
  if (span == nullptr) return kInvalidValue;
  if (--span->references == 0) {
    munmap(OnHost(address), span->size);
    spans.Remove(*span);
  }
  return StickyError();
}

int GpusFor(unsigned host_flags) {
  return (host_flags & cuda::kHostPortable) != 0 ? kEveryGpu : CurrentGpu();
}

// The pinned memory at a host address, or null.
const Span* PinnedAt(Spans& spans, Address address) {
  const Span* span = spans.At(address, Kind::kHostAllocated);
  return span != nullptr ? span : spans.At(address | kRegisteredBit, Kind::kRegistered);
}

}  // namespace

TEST_DEVICE_CALL cuMemAlloc_v2(Address* address, size_t size) {
  TEST_DEVICE_CHECK(CheckContext());
  if (size == 0) return kInvalidValue;
  const std::shared_ptr<MemoryFile> file = MemoryFile::Create(CurrentGpu(), size);
  if (!file) return cuda::kOutOfMemory;
  Spans spans;
  *address = MapFile(spans, file, Kind::kAllocated);
  return cuda::kSuccess;
}

TEST_DEVICE_CALL cuMemFree_v2(Address address) { return Unmap(address, Kind::kAllocated); }

TEST_DEVICE_CALL cuMemGetInfo_v2(size_t* free, size_t* total) {
  TEST_DEVICE_CHECK(CheckContext());
  *total = kGpuBytes;
  *free = IsOn("full") ? 0 : kGpuBytes - AllocatedBytes(CurrentGpu());
  return cuda::kSuccess;
}

TEST_DEVICE_CALL cuMemGetAddressRange_v2(Address* base, size_t* size, Address address) {
  TEST_DEVICE_CHECK(CheckContext());
  Spans spans;
  const Span* span = spans.At(address);
  if (span == nullptr || (span->kind != Kind::kAllocated && span->kind != Kind::kOpened))
    return kInvalidValue;
  *base = span->start;
  *size = span->size;
  return cuda::kSuccess;
}

TEST_DEVICE_CALL cuPointerGetAttribute(void* out, int attribute, Address address) {
  TEST_DEVICE_CHECK(StickyError());
  Spans spans;
  const Span* pinned = PinnedAt(spans, address);
  const Span* span = pinned != nullptr ? pinned : spans.At(address);
  if (span == nullptr) return kInvalidValue;
  const auto give = [&](auto value) {
    std::memcpy(out, &value, sizeof value);
    return cuda::kSuccess;
  };
  if (attribute == cuda::kPointerMemoryType)
    return give(pinned != nullptr ? 1U : cuda::kMemoryTypeDevice);
  if (attribute == cuda::kPointerDeviceOrdinal)
    return give(span->gpu == kEveryGpu ? 0 : OrdinalOf(span->gpu));
  if (attribute == cuda::kPointerIsLegacyIpcCapable)
    return give(span->kind == Kind::kAllocated ? 1U : 0U);
  if (attribute == cuda::kPointerBlockId) return give(span->physical.id);
  if (attribute == cuda::kPointerMappingBase) return give(span->start);
  return attribute == cuda::kPointerMappingSize ? give(span->size) : kInvalidValue;
}

TEST_DEVICE_CALL cuMemHostRegister_v2(void* pointer, size_t size, unsigned flags) {
  TEST_DEVICE_CHECK(CheckContext());
  const auto address = reinterpret_cast<Address>(pointer);
  if (pointer == nullptr || size == 0 || OnHost(address) != pointer) return kInvalidValue;
  if (IsOn("unpinnable")) return cuda::kOutOfMemory;
  Spans spans;
  if (spans.Overlap(address, size) || spans.Overlap(address | kRegisteredBit, size))
    return kAlreadyRegistered;
  spans.Add({address | kRegisteredBit, size, Kind::kRegistered, GpusFor(flags)});
  return cuda::kSuccess;
}

TEST_DEVICE_CALL cuMemHostUnregister(void* pointer) {
  if (CurrentGpu() < 0) return kInvalidContext;
  Spans spans;
  const Span* span =
      spans.StartingAt(reinterpret_cast<Address>(pointer) | kRegisteredBit, Kind::kRegistered);
  if (span == nullptr || OnHost(span->start) != pointer) return kNotRegistered;
  spans.Remove(*span);
  return StickyError();
}

// With unified addressing, this memory has one address for the host and the GPUs.
TEST_DEVICE_CALL cuMemHostAlloc(void** pointer, size_t size, unsigned flags) {
  TEST_DEVICE_CHECK(CheckContext());
  *pointer = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (*pointer == MAP_FAILED) return cuda::kOutOfMemory;
  Spans().Add({reinterpret_cast<Address>(*pointer), size, Kind::kHostAllocated, GpusFor(flags)});
  return cuda::kSuccess;
}

TEST_DEVICE_CALL cuMemFreeHost(void* pointer) {
  return Unmap(reinterpret_cast<Address>(pointer), Kind::kHostAllocated);
}

TEST_DEVICE_CALL cuMemHostGetDevicePointer_v2(Address* address, void* pointer, unsigned flags) {
  TEST_DEVICE_CHECK(CheckContext());
  Spans spans;
  const Span* span = PinnedAt(spans, reinterpret_cast<Address>(pointer));
  if (span == nullptr || flags != 0) return kInvalidValue;
  *address = reinterpret_cast<Address>(pointer) | (span->start & kRegisteredBit);
  return cuda::kSuccess;
}

TEST_DEVICE_CALL cuIpcGetMemHandle(cuda::IpcHandle* handle, Address address) {
  TEST_DEVICE_CHECK(CheckContext());
  if (IsOn("wsl2")) return kNotSupported;
  Spans spans;
  const Span* span = spans.StartingAt(address, Kind::kAllocated);
  if (span == nullptr) return kInvalidValue;
  *handle = span->physical.file->name;
  return cuda::kSuccess;
}

TEST_DEVICE_CALL cuIpcOpenMemHandle_v2(Address* address, cuda::IpcHandle handle, unsigned flags) {
  TEST_DEVICE_CHECK(CheckContext());
  if (flags != cuda::kIpcLazyEnablePeerAccess) return kInvalidValue;
  if (IsOn("wsl2")) return kNotSupported;
  const std::shared_ptr<MemoryFile> file = MemoryFile::Open(handle);
  if (!file) return kInvalidHandle;
  Spans spans;
  Span* opened = spans.OpenedFrom(handle);
  if (opened != nullptr) ++opened->references;
  *address = opened != nullptr ? opened->start : MapFile(spans, file, Kind::kOpened);
  return cuda::kSuccess;
}

TEST_DEVICE_CALL cuIpcCloseMemHandle(Address address) { return Unmap(address, Kind::kOpened); }

}  // namespace kvtier::gpu::test_device
