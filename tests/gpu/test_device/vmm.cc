// The virtual memory management calls.
#include <fcntl.h>
#include <sys/mman.h>

#include "tests/gpu/test_device/address_space.h"

namespace kvtier::gpu::test_device {
namespace {

constexpr size_t kGranularity = size_t{2} << 20;

void* Reserve(void* at, size_t size) {
  return mmap(at, size, PROT_NONE,
              MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (at == nullptr ? 0 : MAP_FIXED), -1, 0);
}

cuda::Physical NewHandle(Physical physical) {
  return reinterpret_cast<cuda::Physical>(new Physical(std::move(physical)));
}

Physical* PhysicalOf(cuda::Physical handle) {
  return reinterpret_cast<Physical*>(handle);  // NOLINT(performance-no-int-to-ptr)
}

// Calls `use` with each chunk of a range, which must consist of whole chunks.
template <typename Function>
Result ForEachChunk(Address address, size_t size, const Function& use) {
  Spans spans;
  for (const Address end = address + size; address < end;) {
    Span* chunk = spans.StartingAt(address, Kind::kChunk);
    if (chunk == nullptr || chunk->size > end - address) return kInvalidValue;
    address += chunk->size;
    TEST_DEVICE_CHECK(use(spans, *chunk));
  }
  return StickyError();
}

}  // namespace

TEST_DEVICE_CALL cuMemGetAllocationGranularity(size_t* size,
                                               const cuda::AllocationProperties* /*properties*/,
                                               int /*option*/) {
  *size = kGranularity;
  return StickyError();
}

TEST_DEVICE_CALL cuMemCreate(cuda::Physical* handle, size_t size,
                             const cuda::AllocationProperties* properties, uint64_t /*flags*/) {
  TEST_DEVICE_CHECK(StickyError());
  const int gpu = GpuAt(properties->location.id);
  const bool shareable = properties->handle_types == cuda::kHandleTypeFd;
  if (size == 0 || size % kGranularity != 0) return kInvalidValue;
  if (gpu < 0) return kInvalidDevice;
  if (shareable && IsOn("wsl2")) return kNotSupported;
  const std::shared_ptr<MemoryFile> file = MemoryFile::Create(gpu, size);
  if (!file) return cuda::kOutOfMemory;
  *handle = NewHandle({file, shareable});
  return cuda::kSuccess;
}

TEST_DEVICE_CALL cuMemRelease(cuda::Physical handle) {
  delete PhysicalOf(handle);
  return StickyError();
}

TEST_DEVICE_CALL cuMemRetainAllocationHandle(cuda::Physical* handle, void* address) {
  TEST_DEVICE_CHECK(StickyError());
  Spans spans;
  const Span* chunk = spans.At(reinterpret_cast<Address>(address), Kind::kChunk);
  if (chunk == nullptr) return kInvalidValue;
  *handle = NewHandle(chunk->physical);
  return cuda::kSuccess;
}

TEST_DEVICE_CALL cuMemExportToShareableHandle(void* out, cuda::Physical handle, int type,
                                              uint64_t /*flags*/) {
  TEST_DEVICE_CHECK(StickyError());
  if (IsOn("wsl2")) return kNotSupported;
  if (!PhysicalOf(handle)->shareable || type != cuda::kHandleTypeFd) return kInvalidValue;
  *static_cast<int*>(out) = fcntl(PhysicalOf(handle)->file->fd, F_DUPFD_CLOEXEC, 0);
  return cuda::kSuccess;
}

TEST_DEVICE_CALL cuMemImportFromShareableHandle(cuda::Physical* handle, void* fd, int type) {
  TEST_DEVICE_CHECK(StickyError());
  if (IsOn("wsl2")) return kNotSupported;
  const auto file = MemoryFile::Adopt(
      fcntl(static_cast<int>(reinterpret_cast<intptr_t>(fd)), F_DUPFD_CLOEXEC, 0));
  if (!file || type != cuda::kHandleTypeFd) return kInvalidValue;
  if (OrdinalOf(file->gpu) < 0) return kInvalidDevice;
  *handle = NewHandle({file});
  return cuda::kSuccess;
}

TEST_DEVICE_CALL cuMemAddressReserve(Address* address, size_t size, size_t /*alignment*/,
                                     Address /*hint*/, uint64_t /*flags*/) {
  TEST_DEVICE_CHECK(StickyError());
  void* reserved = size % kGranularity == 0 ? Reserve(nullptr, size) : MAP_FAILED;
  if (reserved == MAP_FAILED) return kInvalidValue;
  *address = reinterpret_cast<Address>(reserved) | kDeviceBit;
  return cuda::kSuccess;
}

TEST_DEVICE_CALL cuMemAddressFree(Address address, size_t size) {
  return Spans().Overlap(address, size) || munmap(OnHost(address), size) != 0 ? kInvalidValue
                                                                              : StickyError();
}

TEST_DEVICE_CALL cuMemMap(Address address, size_t size, size_t offset, cuda::Physical handle,
                          uint64_t /*flags*/) {
  TEST_DEVICE_CHECK(StickyError());
  const MemoryFile& file = *PhysicalOf(handle)->file;
  Spans spans;
  if (offset != 0 || size != file.size || (address & kDeviceBit) == 0 ||
      spans.Overlap(address, size) ||
      mmap(OnHost(address), size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file.fd, 0) ==
          MAP_FAILED) {
    return kInvalidValue;
  }
  spans.Add({address, size, Kind::kChunk, file.gpu, *PhysicalOf(handle), /*access=*/0});
  return cuda::kSuccess;
}

TEST_DEVICE_CALL cuMemUnmap(Address address, size_t size) {
  return ForEachChunk(address, size, [](Spans& spans, const Span& chunk) {
    Reserve(OnHost(chunk.start), chunk.size);
    spans.Remove(chunk);
    return cuda::kSuccess;
  });
}

// The GPUs are not peers, so each can be given access only to its own memory.
TEST_DEVICE_CALL cuMemSetAccess(Address address, size_t size, const cuda::Access* access,
                                size_t count) {
  return ForEachChunk(address, size, [&](Spans& /*spans*/, Span& chunk) {
    if (count != 1 || GpuAt(access->location.id) != chunk.gpu) return kInvalidDevice;
    chunk.access = access->flags;
    return cuda::kSuccess;
  });
}

}  // namespace kvtier::gpu::test_device
