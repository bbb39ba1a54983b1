#include "gpu/export.h"

#include <fcntl.h>

#include "base/errors.h"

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
  absl::StatusOr<std::string> handle = IpcHandleOf(*out.device, base);
  out.obstacle = Within("the memory has no IPC handle", handle.status());
  out.ipc_handle = std::move(handle).value_or("");
  return absl::OkStatus();
}

bool IsFromMemCreate(Address address) {
  cuda::Physical physical = 0;
  if (!KVTIER_CUDA(MemRetainAllocationHandle, &physical, PointerTo(address)).ok()) return false;
  cuda::api().MemRelease(physical);
  return true;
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
  out.obstacle = ExportChunk(*out.device, out.chunks.front()).status();
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Export> Describe(const void* address, Bytes size) {
  if (size == Bytes(0)) return Invalid("the buffer is empty");
  const Address start = AddressOf(address);
  Export out{.address = start, .size = size};
  KVTIER_ASSIGN_OR_RETURN(out.device, DeviceHolding(start));
  KVTIER_USE_DEVICE(*out.device);
  unsigned type = 0;
  KVTIER_RETURN_IF_ERROR(KVTIER_CUDA(PointerGetAttribute, &type, cuda::kPointerMemoryType, start));
  if (type != cuda::kMemoryTypeDevice)
    return Invalid("the address is host memory; share that as a memfd");
  KVTIER_RETURN_IF_ERROR(IsFromMemCreate(start) ? DescribeChunks(start, out)
                                                : DescribeAllocation(start, out));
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
    return Error(Code::kFailedPrecondition,
                 "the memory cannot be exported as a file descriptor: {}", Message(status));
  }
  fcntl(fd, F_SETFD, FD_CLOEXEC);
  return UniqueFd(fd);
}

bool IsStillMapped(const Export& memory) {
  return memory.chunks.empty() || BlockAt(memory.chunks.front().address) == memory.first_block;
}

}  // namespace kvtier::gpu
