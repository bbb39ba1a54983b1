#include <fcntl.h>
#include <sys/mman.h>

#include <cstring>
#include <map>
#include <mutex>

#include "tests/gpu/test_device/state.h"

// NOLINTBEGIN(performance-no-int-to-ptr)
namespace kvtier::gpu::test_device {
namespace {

// Makes an address non-canonical, so that the host cannot use it.
constexpr Address kDeviceBit = Address{1} << 56;
constexpr size_t kGranularity = size_t{2} << 20;
constexpr size_t kDeviceBytes = size_t{4} << 30;

struct Physical {
  std::shared_ptr<SharedFile> file;
  bool shareable = false;
};

enum class Kind { kAllocated, kOpened, kChunk, kPinnedHost };

struct Span {
  size_t size;
  Kind kind;
  int device;
  Physical physical;
  bool accessible = true;
};

struct Spans {
  std::mutex mutex;
  std::map<Address, Span> by_start;
};

Spans& AllSpans() {
  static auto* const spans = new Spans();
  return *spans;
}

char* OnHost(Address address) { return reinterpret_cast<char*>(address & ~kDeviceBit); }

std::string KindOfFile() { return "memory" + std::to_string(CurrentDevice()); }

// Calls `use` with the span that holds `address`, if there is one of that kind.
template <typename Use>
Result WithSpan(Address address, std::initializer_list<Kind> kinds, const Use& use) {
  const std::lock_guard lock(AllSpans().mutex);
  auto found = AllSpans().by_start.upper_bound(address);
  if (found == AllSpans().by_start.begin() || address - (--found)->first >= found->second.size)
    return kInvalidValue;
  for (const Kind kind : kinds) {
    if (kind == found->second.kind) return use(found->first, found->second);
  }
  return kInvalidValue;
}

Result Add(Address start, Span span) {
  const std::lock_guard lock(AllSpans().mutex);
  return AllSpans().by_start.emplace(start, std::move(span)).second ? cuda::kSuccess
                                                                    : kInvalidValue;
}

Result MapFile(Address* address, const std::shared_ptr<SharedFile>& file, Kind kind) {
  if (!file) return kInvalidHandle;
  *address = reinterpret_cast<Address>(
                 mmap(nullptr, file->size, PROT_READ | PROT_WRITE, MAP_SHARED, file->fd, 0)) |
             kDeviceBit;
  return Add(*address, {file->size, kind, CurrentDevice(), {file}});
}

// `release` gets the span's size.
template <typename Release>
Result Remove(Address address, Kind kind, const Release& release) {
  return WithSpan(address, {kind}, [&](Address start, const Span& span) {
    if (start != address) return kInvalidValue;
    release(span.size);
    AllSpans().by_start.erase(start);
    return cuda::kSuccess;
  });
}

Result Unmap(Address address, Kind kind) {
  return Remove(address, kind, [&](size_t size) { munmap(OnHost(address), size); });
}

void* Reserve(void* at, size_t size) {
  return mmap(at, size, PROT_NONE,
              MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (at == nullptr ? 0 : MAP_FIXED), -1, 0);
}

cuda::Physical NewHandle(Physical physical) {
  return reinterpret_cast<cuda::Physical>(new Physical(std::move(physical)));
}

}  // namespace

char* Resolve(Address address, size_t size, bool pageable) {
  const bool on_device = (address & kDeviceBit) != 0;
  for (Address at = address; at < address + size;) {
    const Result found =
        WithSpan(at, {Kind::kAllocated, Kind::kOpened, Kind::kChunk, Kind::kPinnedHost},
                 [&](Address start, const Span& span) {
                   at = start + span.size;
                   const bool fits = span.kind == Kind::kChunk || at >= address + size;
                   return fits && span.accessible && (!on_device || span.device == CurrentDevice())
                              ? cuda::kSuccess
                              : kIllegalAddress;
                 });
    if (found == kInvalidValue && !on_device && pageable) break;
    if (found != cuda::kSuccess) return nullptr;
  }
  return OnHost(address);
}

TEST_DEVICE_CALL cuMemAlloc_v2(Address* address, size_t size) {
  TEST_DEVICE_NEEDS_CONTEXT();
  return size > kDeviceBytes
             ? cuda::kOutOfMemory
             : MapFile(address, SharedFile::Create(KindOfFile(), size), Kind::kAllocated);
}

TEST_DEVICE_CALL cuMemFree_v2(Address address) { return Unmap(address, Kind::kAllocated); }

TEST_DEVICE_CALL cuMemGetInfo_v2(size_t* free, size_t* total) {
  TEST_DEVICE_NEEDS_CONTEXT();
  *total = kDeviceBytes;
  *free = kDeviceBytes - SharedFile::AllocatedBytes(KindOfFile());
  return cuda::kSuccess;
}

TEST_DEVICE_CALL cuMemGetAddressRange_v2(Address* base, size_t* size, Address address) {
  TEST_DEVICE_NEEDS_CONTEXT();
  return WithSpan(address, {Kind::kAllocated, Kind::kOpened}, [&](Address start, const Span& span) {
    *base = start;
    *size = span.size;
    return cuda::kSuccess;
  });
}

TEST_DEVICE_CALL cuPointerGetAttribute(void* out, int attribute, Address address) {
  return WithSpan(address, {Kind::kAllocated, Kind::kOpened, Kind::kChunk, Kind::kPinnedHost},
                  [&](Address start, const Span& span) {
                    const auto give = [&](auto value) {
                      std::memcpy(out, &value, sizeof value);
                      return cuda::kSuccess;
                    };
                    if (attribute == cuda::kPointerMemoryType)
                      return give(span.kind == Kind::kPinnedHost ? 1U : cuda::kMemoryTypeDevice);
                    if (attribute == cuda::kPointerDeviceOrdinal) return give(span.device);
                    if (attribute == cuda::kPointerIsLegacyIpcCapable)
                      return give(span.kind == Kind::kAllocated ? 1U : 0U);
                    if (attribute == cuda::kPointerBlockId)
                      return give(reinterpret_cast<uint64_t>(span.physical.file.get()));
                    if (attribute == cuda::kPointerMappingBase) return give(start);
                    return attribute == cuda::kPointerMappingSize ? give(span.size) : kInvalidValue;
                  });
}

TEST_DEVICE_CALL cuMemHostRegister_v2(void* pointer, size_t size, unsigned /*flags*/) {
  TEST_DEVICE_NEEDS_CONTEXT();
  return IsFlagged("unpinnable")
             ? cuda::kOutOfMemory
             : Add(reinterpret_cast<Address>(pointer), {size, Kind::kPinnedHost, CurrentDevice()});
}

TEST_DEVICE_CALL cuMemHostUnregister(void* pointer) {
  return Remove(reinterpret_cast<Address>(pointer), Kind::kPinnedHost, [](size_t) {});
}

TEST_DEVICE_CALL cuMemHostAlloc(void** pointer, size_t size, unsigned /*flags*/) {
  TEST_DEVICE_NEEDS_CONTEXT();
  *pointer = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  return Add(reinterpret_cast<Address>(*pointer), {size, Kind::kPinnedHost, CurrentDevice()});
}

TEST_DEVICE_CALL cuMemFreeHost(void* pointer) {
  return Unmap(reinterpret_cast<Address>(pointer), Kind::kPinnedHost);
}

TEST_DEVICE_CALL cuMemHostGetDevicePointer_v2(Address* address, void* pointer, unsigned /*flags*/) {
  TEST_DEVICE_NEEDS_CONTEXT();
  *address = reinterpret_cast<Address>(pointer);
  return Resolve(*address, 1, false) == nullptr ? kInvalidValue : cuda::kSuccess;
}

TEST_DEVICE_CALL cuIpcGetMemHandle(cuda::IpcHandle* handle, Address address) {
  TEST_DEVICE_NEEDS_CONTEXT();
  return WithSpan(address, {Kind::kAllocated}, [&](Address start, const Span& span) {
    *handle = span.physical.file->name;
    return start == address ? cuda::kSuccess : kInvalidValue;
  });
}

TEST_DEVICE_CALL cuIpcOpenMemHandle_v2(Address* address, cuda::IpcHandle handle, unsigned flags) {
  TEST_DEVICE_NEEDS_CONTEXT();
  return flags == cuda::kIpcLazyEnablePeerAccess
             ? MapFile(address, SharedFile::Open(handle, KindOfFile()), Kind::kOpened)
             : kInvalidValue;
}

TEST_DEVICE_CALL cuIpcCloseMemHandle(Address address) { return Unmap(address, Kind::kOpened); }

TEST_DEVICE_CALL cuMemGetAllocationGranularity(size_t* size,
                                               const cuda::AllocationProperties* /*properties*/,
                                               int /*option*/) {
  *size = kGranularity;
  return cuda::kSuccess;
}

TEST_DEVICE_CALL cuMemCreate(cuda::Physical* handle, size_t size,
                             const cuda::AllocationProperties* properties, uint64_t /*flags*/) {
  if (size % kGranularity != 0) return kInvalidValue;
  *handle = NewHandle(
      {SharedFile::Create(KindOfFile(), size), properties->handle_types == cuda::kHandleTypeFd});
  return cuda::kSuccess;
}

TEST_DEVICE_CALL cuMemRelease(cuda::Physical handle) {
  delete reinterpret_cast<Physical*>(handle);
  return cuda::kSuccess;
}

TEST_DEVICE_CALL cuMemRetainAllocationHandle(cuda::Physical* handle, void* address) {
  return WithSpan(reinterpret_cast<Address>(address), {Kind::kChunk},
                  [&](Address, const Span& span) {
                    *handle = NewHandle(span.physical);
                    return cuda::kSuccess;
                  });
}

TEST_DEVICE_CALL cuMemExportToShareableHandle(void* out, cuda::Physical handle, int type,
                                              uint64_t /*flags*/) {
  const auto& physical = *reinterpret_cast<Physical*>(handle);
  if (!physical.shareable || type != cuda::kHandleTypeFd) return kInvalidValue;
  *static_cast<int*>(out) = fcntl(physical.file->fd, F_DUPFD_CLOEXEC, 0);
  return cuda::kSuccess;
}

TEST_DEVICE_CALL cuMemImportFromShareableHandle(cuda::Physical* handle, void* fd, int /*type*/) {
  const auto file = SharedFile::Adopt(
      fcntl(static_cast<int>(reinterpret_cast<intptr_t>(fd)), F_DUPFD_CLOEXEC, 0));
  if (!file) return kInvalidValue;
  *handle = NewHandle({file});
  return cuda::kSuccess;
}

TEST_DEVICE_CALL cuMemAddressReserve(Address* address, size_t size, size_t /*alignment*/,
                                     Address /*hint*/, uint64_t /*flags*/) {
  void* reserved = size % kGranularity == 0 ? Reserve(nullptr, size) : MAP_FAILED;
  *address = reinterpret_cast<Address>(reserved) | kDeviceBit;
  return reserved == MAP_FAILED ? kInvalidValue : cuda::kSuccess;
}

TEST_DEVICE_CALL cuMemAddressFree(Address address, size_t size) {
  return munmap(OnHost(address), size) == 0 ? cuda::kSuccess : kInvalidValue;
}

TEST_DEVICE_CALL cuMemMap(Address address, size_t size, size_t offset, cuda::Physical handle,
                          uint64_t /*flags*/) {
  const auto& physical = *reinterpret_cast<Physical*>(handle);
  if (offset != 0 || size != physical.file->size ||
      mmap(OnHost(address), size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, physical.file->fd,
           0) == MAP_FAILED) {
    return kInvalidValue;
  }
  return Add(address, {size, Kind::kChunk, CurrentDevice(), physical, /*accessible=*/false});
}

TEST_DEVICE_CALL cuMemUnmap(Address address, size_t /*size*/) {
  return Remove(address, Kind::kChunk, [&](size_t size) { Reserve(OnHost(address), size); });
}

TEST_DEVICE_CALL cuMemSetAccess(Address address, size_t size, const cuda::Access* access,
                                size_t /*count*/) {
  Result result = cuda::kSuccess;
  for (Address at = address; at < address + size && result == cuda::kSuccess;) {
    result = WithSpan(at, {Kind::kChunk}, [&](Address, Span& span) {
      span.accessible = access->location.id == span.device;
      at += span.size;
      return cuda::kSuccess;
    });
  }
  return result;
}

}  // namespace kvtier::gpu::test_device
// NOLINTEND(performance-no-int-to-ptr)
