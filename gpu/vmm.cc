#include "gpu/vmm.h"

#include <vector>

#include "absl/functional/function_ref.h"
#include "base/errors.h"

namespace kvtier::gpu {
namespace {

constexpr Bytes kLargestChunk = GiB(1 << 12);

absl::StatusOr<Memory> MapAll(const Device& device, const std::vector<Bytes>& sizes,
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
  const cuda::Access access{{cuda::kLocationDevice, device.ordinal()}};
  KVTIER_RETURN_IF_ERROR(
      KVTIER_CUDA(MemSetAccess, memory.address, memory.size.count(), &access, 1));
  return memory;
}

}  // namespace

absl::StatusOr<Memory> MapChunks(const Device& device, std::span<const SharedChunk> chunks) {
  if (chunks.empty()) return Invalid("chunks is empty");
  std::vector<Bytes> sizes;
  for (const SharedChunk& chunk : chunks) {
    if (chunk.size == Bytes(0) || chunk.size > kLargestChunk)
      return Invalid("chunks[{}]: size_bytes is {}", sizes.size(), chunk.size.count());
    sizes.push_back(chunk.size);
  }
  KVTIER_USE_DEVICE(device);
  return MapAll(device, sizes, [&](size_t index, cuda::Physical* physical) {
    return KVTIER_CUDA(MemImportFromShareableHandle, physical, PointerTo(chunks[index].fd),
                       cuda::kHandleTypeFd);
  });
}

absl::StatusOr<Memory> AllocateChunks(const Device& device, size_t count, bool shareable) {
  KVTIER_USE_DEVICE(device);
  const cuda::AllocationProperties properties{
      .handle_types = shareable ? cuda::kHandleTypeFd : 0,
      .location = {cuda::kLocationDevice, device.ordinal()}};
  size_t size = 0;
  KVTIER_RETURN_IF_ERROR(KVTIER_CUDA(MemGetAllocationGranularity, &size, &properties, 0));
  return MapAll(device, std::vector(count, Bytes(size)), [&](size_t, cuda::Physical* physical) {
    return KVTIER_CUDA(MemCreate, physical, size, &properties, 0);
  });
}

}  // namespace kvtier::gpu
