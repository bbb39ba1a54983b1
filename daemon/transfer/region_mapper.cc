#include "daemon/transfer/region_mapper.h"

#include <sys/stat.h>

#include "base/errors.h"
#include "base/limits.h"
#include "gpu/vmm.h"

namespace kvtier::daemon {
namespace {

absl::StatusOr<Mapping> MapMemfd(int fd) {
  KVTIER_RETURN_IF_ERROR(CheckShareable(fd));
  struct stat info {};
  if (fstat(fd, &info) != 0) return SystemError(errno, "cannot inspect the memfd");
  // Filling the page tables now spares the first load a fault on every page. For pages that the
  // worker has not allocated yet, it would allocate them, at the daemon's expense.
  const bool allocated = info.st_blocks * S_BLKSIZE >= info.st_size;
  return Mapping::Create(fd, Bytes(info.st_size), Mapping::Access::kReadWrite, allocated);
}

absl::StatusOr<gpu::Memory> MapDeviceMemory(const gpu::Device& device, const BufferSource& source) {
  std::vector<gpu::SharedChunk> chunks;
  for (const BufferSource::Descriptor& chunk : source.descriptors)
    chunks.push_back({chunk.fd->get(), chunk.size});
  absl::StatusOr<gpu::Memory> memory = source.kind == BufferSource::Kind::kCudaIpc
                                           ? gpu::Memory::OpenIpc(device, source.ipc_handle)
                                           : gpu::MapChunks(device, chunks);
  if (!memory.ok())
    return Invalid("the device memory cannot be mapped: {}", Message(memory.status()));
  const Extent part = source.part;
  if (part.offset > memory->size || part.size > memory->size - part.offset) {
    return Error(Code::kOutOfRange,
                 "size_bytes {} at offset_bytes {} lie outside the allocation of {} bytes",
                 part.size.count(), part.offset.count(), memory->size.count());
  }
  return gpu::Memory{memory->address + part.offset.count(), part.size, memory->owner};
}

}  // namespace

absl::StatusOr<gpu::Event> Region::EventOf(const std::string& handle) const {
  if (port == nullptr) return Invalid("events are for device regions only");
  const Lock lock(mutex_);
  if (const auto known = events_.find(handle); known != events_.end()) return known->second;
  if (events_.size() >= kMaxEventsPerRegion) {
    return Error(Code::kResourceExhausted,
                 "this region has seen {} events, which is the limit; reuse them",
                 kMaxEventsPerRegion);
  }
  const absl::StatusOr<gpu::Event> event = gpu::Event::OpenIpc(port->device, handle);
  if (!event.ok()) return Invalid("the event cannot be opened: {}", Message(event.status()));
  return events_.emplace(handle, *event).first->second;
}

absl::StatusOr<Bytes> RegionMapper::Add(const BufferSource& source, Region& region) {
  GpuPort* port = nullptr;
  if (source.kind != BufferSource::Kind::kMemfd) {
    KVTIER_ASSIGN_OR_RETURN(port, gpus_.PortOf(source.device));
  }
  if (region.host_buffers.empty() && region.device_buffers.empty()) region.port = port;
  if (port != region.port)
    return Invalid("a region's buffers must all be in host memory or all on one GPU");
  if (port == nullptr) {
    KVTIER_ASSIGN_OR_RETURN(Mapping mapping, MapMemfd(source.descriptors.front().fd->get()));
    return region.host_buffers.emplace_back(std::move(mapping)).size();
  }
  KVTIER_ASSIGN_OR_RETURN(gpu::Memory memory, MapDeviceMemory(port->device, source));
  return region.device_buffers.emplace_back(std::move(memory)).size;
}

absl::StatusOr<std::shared_ptr<const Region>> RegionMapper::Map(
    const std::vector<BufferSource>& buffers, Layout layout) {
  auto region = std::make_unique<Region>();
  std::vector<Bytes> sizes;
  for (const BufferSource& source : buffers) {
    const absl::StatusOr<Bytes> size = Add(source, *region);
    if (!size.ok()) return Within(fmt::format("buffers[{}]", sizes.size()), size.status());
    sizes.push_back(*size);
  }
  KVTIER_ASSIGN_OR_RETURN(region->geometry, Geometry::Create(std::move(layout), std::move(sizes)));
  return std::shared_ptr<const Region>(region.release(), [this](const Region* unused) {
    unmapper_.Post([unused] { delete unused; });
  });
}

}  // namespace kvtier::daemon
