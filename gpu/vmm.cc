#include "gpu/vmm.h"

#include <vector>

#include "absl/functional/function_ref.h"
#include "base/errors.h"

namespace kvtier::gpu {
namespace {

constexpr Bytes kLargestChunk = GiB(1 << 12);

absl::StatusOr<Memory> MapAll(const Device& device, const std::vector<Bytes>& sizes, int access,
                              absl::FunctionRef<absl::Status(size_t, cuda::Physical*)> obtain) {
  Memory memory;
  for (const Bytes size : sizes) memory.size += size;
  KVTIER_RETURN_IF_ERROR(
      KVTIER_CUDA(MemAddressReserve, &memory.address, memory.size.count(), 0, 0, 0));
  const auto mapped = std::make_shared<std::vector<Bytes>>();
  memory.owner = FreedBy(device, [mapped, address = memory.address, total = memory.size] {
    Address at = address;
    for (const Bytes size : *mapped)
      cuda::api().MemUnmap(std::exchange(at, at + size.count()), size.count());
    cuda::api().MemAddressFree(address, total.count());
  });
  Address at = memory.address;
  for (const Bytes size : sizes) {
    cuda::Physical physical = 0;
    KVTIER_RETURN_IF_ERROR(obtain(mapped->size(), &physical));
    const absl::Status status = KVTIER_CUDA(MemMap, at, size.count(), 0, physical, 0);
    cuda::api().MemRelease(physical);  // The mapping keeps it.
    KVTIER_RETURN_IF_ERROR(status);
    mapped->push_back(size);
    at += size.count();
  }
  const cuda::Access granted{{cuda::kLocationDevice, device.ordinal()}, access};
  KVTIER_RETURN_IF_ERROR(
      KVTIER_CUDA(MemSetAccess, memory.address, memory.size.count(), &granted, 1));
  return memory;
}

absl::StatusOr<Memory> Allocate(const Device& device, size_t count, Bytes least, bool shareable) {
  KVTIER_USE_DEVICE(device);
  const cuda::AllocationProperties properties{
      .handle_types = shareable ? cuda::kHandleTypeFd : 0,
      .location = {cuda::kLocationDevice, device.ordinal()}};
  size_t granularity = 0;
  KVTIER_RETURN_IF_ERROR(KVTIER_CUDA(MemGetAllocationGranularity, &granularity, &properties, 0));
  const Bytes size = RoundUp(least, Bytes(granularity));
  return MapAll(device, std::vector(count, size), cuda::kAccessReadWrite,
                [&](size_t, cuda::Physical* physical) {
                  return KVTIER_CUDA(MemCreate, physical, size.count(), &properties, 0);
                });
}

}  // namespace

absl::StatusOr<Memory> MapChunks(const Device& device, std::span<const SharedChunk> chunks,
                                 int access) {
  if (chunks.empty()) return Invalid("chunks is empty");
  std::vector<Bytes> sizes;
  for (const SharedChunk& chunk : chunks) {
    if (chunk.size == Bytes(0) || chunk.size > kLargestChunk)
      return Invalid("chunks[{}]: size_bytes is {}", sizes.size(), chunk.size.count());
    sizes.push_back(chunk.size);
  }
  KVTIER_USE_DEVICE(device);
  return MapAll(device, sizes, access, [&](size_t index, cuda::Physical* physical) {
    return KVTIER_CUDA(MemImportFromShareableHandle, physical, PointerTo(chunks[index].fd),
                       cuda::kHandleTypeFd);
  });
}

absl::StatusOr<Memory> AllocateShareable(const Device& device, Bytes size) {
  return Allocate(device, 1, size, /*shareable=*/true);
}

absl::StatusOr<Memory> AllocateChunks(const Device& device, size_t count, bool shareable) {
  return Allocate(device, count, Bytes(1), shareable);
}

}  // namespace kvtier::gpu
