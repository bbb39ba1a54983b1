#include "daemon/transfer/region_mapper.h"

#include <sys/stat.h>

#include "base/errors.h"
#include "base/limits.h"
#include "gpu/vmm.h"

namespace kvtier::daemon {
namespace {

// The node that has most of a sample of the pages.
std::optional<int> NumaNodeOfMost(const Mapping& mapping) {
  constexpr size_t kSamples = 15;
  std::array<std::optional<int>, kSamples> ids;
  for (size_t i = 0; i < kSamples; ++i)
    ids[i] = NumaNodeOf(mapping.data() + (mapping.size() / kSamples * i).count());
  return std::ranges::max(ids, {},
                          [&](std::optional<int> id) { return std::ranges::count(ids, id); });
}

absl::StatusOr<Bytes> AddMemfd(int fd, const Arena& arena, Region& region) {
  KVTIER_RETURN_IF_ERROR(CheckShareable(fd));
  struct stat info {};
  if (fstat(fd, &info) != 0) return SystemError(errno, "cannot inspect the memfd");
  // Filling the page tables now spares the first load a fault on every page. For pages that the
  // worker has not allocated yet, it would allocate them, at the daemon's expense.
  const bool allocated = info.st_blocks * S_BLKSIZE >= info.st_size;
  KVTIER_ASSIGN_OR_RETURN(Mapping mapping, Mapping::Create(fd, Bytes(info.st_size),
                                                           Mapping::Access::kReadWrite, allocated));
  if (allocated && !region.numa_node && arena.nodes().size() > 1)
    region.numa_node = arena.IndexOf(NumaNodeOfMost(mapping));
  return region.host_buffers.emplace_back(std::move(mapping)).size();
}

absl::StatusOr<gpu::Memory> MapDeviceMemory(const gpu::Device& device, const BufferSource& source) {
  std::vector<gpu::SharedChunk> chunks;
  for (const BufferSource::Descriptor& chunk : source.descriptors)
    chunks.push_back({chunk.fd->get(), chunk.size});
  absl::StatusOr<gpu::Memory> memory = source.kind == BufferSource::Kind::kCudaIpc
                                           ? gpu::Memory::OpenIpc(device, source.ipc_handle)
                                           : gpu::MapChunks(device, chunks);
  if (absl::IsInvalidArgument(memory.status())) return memory;
  if (!memory.ok()) {
    return Error(Code::kFailedPrecondition, "the daemon cannot map the device memory{}: {}",
                 chunks.empty() ? " by its IPC handle, which works only for the same user" : "",
                 Message(memory.status()));
  }
  const Extent part = source.part;
  if (part.offset > memory->size || part.size > memory->size - part.offset) {
    return Error(Code::kOutOfRange,
                 "size_bytes {} at offset_bytes {} lie outside the allocation of {} bytes",
                 part.size.count(), part.offset.count(), memory->size.count());
  }
  return gpu::Memory{memory->address + part.offset.count(), part.size, memory->owner};
}

absl::StatusOr<Mapping> MapFlags(int fd) {
  KVTIER_RETURN_IF_ERROR(CheckShareable(fd));
  KVTIER_ASSIGN_OR_RETURN(const Bytes size, FileSize(fd));
  return Mapping::Create(fd, size, Mapping::Access::kRead);
}

std::optional<Region::Path> PathOf(RegionSource& source, const Region& region) {
  if (source.staging) {
    source.staging->name = region.port == nullptr ? "host" : "staged";
    return std::move(source.staging);
  }
  if (region.port == nullptr) return std::nullopt;
  return Region::Path{region.port->device.uuid(), "direct",
                      source.buffers.front().kind == BufferSource::Kind::kCudaVmm
                          ? "the memory is shared by file descriptor"
                          : "the memory is shared by IPC handle"};
}

}  // namespace

absl::StatusOr<Bytes> RegionMapper::Add(const BufferSource& source, Region& region) {
  GpuPort* port = nullptr;
  if (source.kind != BufferSource::Kind::kMemfd) {
    KVTIER_ASSIGN_OR_RETURN(port, gpus_.PortOf(source.device));
  }
  if (region.host_buffers.empty() && region.device_buffers.empty()) region.port = port;
  if (port != region.port)
    return Invalid("a region's buffers must all be in host memory or all on one GPU");
  if (port == nullptr) return AddMemfd(source.descriptors.front().fd->get(), arena_, region);
  region.numa_node = port->numa_node;
  absl::StatusOr<gpu::Memory> memory = MapDeviceMemory(port->device, source);
  if (memory.ok()) return region.device_buffers.emplace_back(*std::move(memory)).size;
  gpus_.CheckContext(*port);
  return memory.status();
}

absl::StatusOr<std::shared_ptr<const Region>> RegionMapper::Map(RegionSource source) {
  auto region = std::make_unique<Region>();
  region->claim = std::move(source.claim);
  std::vector<Bytes> sizes;
  for (const BufferSource& buffer : source.buffers) {
    const absl::StatusOr<Bytes> size = Add(buffer, *region);
    if (!size.ok()) return Within(fmt::format("buffers[{}]", sizes.size()), size.status());
    sizes.push_back(*size);
  }
  if (source.flags) {
    absl::StatusOr<Mapping> flags = MapFlags(source.flags->get());
    if (!flags.ok()) return Within("flags_memfd", flags.status());
    region->flags = *std::move(flags);
  }
  KVTIER_ASSIGN_OR_RETURN(region->geometry,
                          Geometry::Create(std::move(source.layout), std::move(sizes)));
  region->path = PathOf(source, *region);
  return std::shared_ptr<const Region>(region.release(), [this](const Region* unused) {
    unmapper_.Post([unused] { delete unused; });
  });
}

}  // namespace kvtier::daemon
