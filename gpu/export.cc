#include "gpu/export.h"

#include <fcntl.h>

#include <map>

#include "base/errors.h"
#include "base/mutex.h"

namespace kvtier::gpu {
namespace {

absl::StatusOr<const Device*> DeviceHolding(Address address) {
  KVTIER_ASSIGN_OR_RETURN(const std::vector<const Device*> devices, Device::All());
  // Asked without a context, so that none is created on a GPU that the worker does not use.
  int ordinal = -1;
  if (!KVTIER_CUDA(PointerGetAttribute, &ordinal, cuda::kPointerDeviceOrdinal, address).ok() ||
      ordinal < 0 || ordinal >= std::ssize(devices)) {
    return Invalid("the address is not device memory");
  }
  return devices[ordinal];
}

absl::Status DescribeAllocation(Address address, Export& out) {
  Address base = 0;
  size_t size = 0;
  KVTIER_RETURN_IF_ERROR(KVTIER_CUDA(MemGetAddressRange, &base, &size, address));
  out.offset = Bytes(address - base);
  if (out.size > Bytes(size) - out.offset) {
    return Error(Code::kOutOfRange,
                 "{} bytes at offset {} lie outside their allocation of {} bytes", out.size.count(),
                 out.offset.count(), size);
  }
  KVTIER_ASSIGN_OR_RETURN(out.ipc_handle, IpcHandleOf(*out.device, base));
  return absl::OkStatus();
}

uint64_t BlockAt(Address address) {
  uint64_t id = 0;
  return KVTIER_CUDA(PointerGetAttribute, &id, cuda::kPointerBlockId, address).ok() ? id : 0;
}

absl::Status DescribeChunks(Address address, Export& out) {
  for (Address at = address; Bytes(at - address) < out.size;) {
    Address base = 0;
    size_t size = 0;
    if (!KVTIER_CUDA(PointerGetAttribute, &base, cuda::kPointerMappingBase, at).ok() ||
        !KVTIER_CUDA(PointerGetAttribute, &size, cuda::kPointerMappingSize, at).ok() ||
        base + size <= at) {
      return Error(Code::kOutOfRange, "only the first {} of {} bytes are mapped", at - address,
                   out.size.count());
    }
    out.chunks.push_back({base, Bytes(size)});
    at = base + size;
  }
  out.offset = Bytes(address - out.chunks.front().address);
  out.first_block = BlockAt(out.chunks.front().address);
  return ExportChunk(*out.device, out.chunks.front()).status();
}

struct EventPool {
  Mutex mutex;
  std::multimap<const Device*, std::unique_ptr<const Event>> idle ABSL_GUARDED_BY(mutex);
  std::vector<std::shared_ptr<const Event>> retired ABSL_GUARDED_BY(mutex);
};

EventPool* Pool() {
  static auto* const pool = new EventPool();
  return pool;
}

}  // namespace

absl::StatusOr<Export> Describe(const void* address, Bytes size) {
  if (size == Bytes(0)) return Invalid("the buffer is empty");
  const Address start = AddressOf(address);
  Export out{.size = size};
  KVTIER_ASSIGN_OR_RETURN(out.device, DeviceHolding(start));
  KVTIER_USE_DEVICE(*out.device);
  unsigned type = 0;
  unsigned classic = 0;
  KVTIER_RETURN_IF_ERROR(KVTIER_CUDA(PointerGetAttribute, &type, cuda::kPointerMemoryType, start));
  if (type != cuda::kMemoryTypeDevice)
    return Invalid("the address is host memory; share that as a memfd");
  KVTIER_RETURN_IF_ERROR(
      KVTIER_CUDA(PointerGetAttribute, &classic, cuda::kPointerIsLegacyIpcCapable, start));
  KVTIER_RETURN_IF_ERROR(classic != 0 ? DescribeAllocation(start, out)
                                      : DescribeChunks(start, out));
  return out;
}

absl::StatusOr<UniqueFd> ExportChunk(const Device& device, const Chunk& chunk) {
  KVTIER_USE_DEVICE(device);
  cuda::Physical physical = 0;
  int fd = -1;
  absl::Status status = KVTIER_CUDA(MemRetainAllocationHandle, &physical, PointerTo(chunk.address));
  if (status.ok()) {
    status = KVTIER_CUDA(MemExportToShareableHandle, &fd, physical, cuda::kHandleTypeFd, 0);
    cuda::api().MemRelease(physical);
  }
  if (!status.ok()) {
    return Invalid(
        "this memory cannot be shared ({}); allocate it with cudaMalloc, or with cuMemCreate and "
        "CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, or copy it through host memory",
        Message(status));
  }
  fcntl(fd, F_SETFD, FD_CLOEXEC);
  return UniqueFd(fd);
}

void RetireEvent(std::shared_ptr<const Event> event) {
  EventPool* pool = Pool();
  const Lock lock(pool->mutex);
  pool->retired.push_back(std::move(event));
}

bool IsStillMapped(const Export& memory) {
  return memory.chunks.empty() || BlockAt(memory.chunks.front().address) == memory.first_block;
}

absl::StatusOr<std::shared_ptr<const Event>> BorrowEvent(const Device& device) {
  EventPool* pool = Pool();
  std::unique_ptr<const Event> event;
  {
    const Lock lock(pool->mutex);
    if (auto idle = pool->idle.extract(&device)) event = std::move(idle.mapped());
  }
  if (!event) {
    KVTIER_ASSIGN_OR_RETURN(Event created, Event::CreateShared(device));
    event = std::make_unique<const Event>(std::move(created));
  }
  return std::shared_ptr<const Event>(event.release(), [pool, &device](const Event* returned) {
    const Lock lock(pool->mutex);
    pool->idle.emplace(&device, returned);
  });
}

}  // namespace kvtier::gpu
