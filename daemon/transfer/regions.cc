#include "daemon/transfer/regions.h"

#include <sys/stat.h>

#include <algorithm>

#include "base/errors.h"
#include "base/limits.h"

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

absl::Status UnknownRegion() {
  return absl::NotFoundError("region is unknown; this worker must get it from Register");
}

}  // namespace

absl::StatusOr<DescriptorId> Regions::AddDescriptor(UniqueFd fd) {
  if (!fd.valid()) return Invalid("the packet carries no descriptor");
  const DescriptorId id{RandomId()};
  const Lock lock(mutex_);
  // Refused and abandoned registrations leave descriptors behind, so the oldest gives way.
  if (descriptors_.size() >= kMaxBuffersPerRegion) descriptors_.erase(descriptors_.begin());
  descriptors_.push_back({id, std::make_shared<UniqueFd>(std::move(fd))});
  return id;
}

absl::StatusOr<std::shared_ptr<const UniqueFd>> Regions::FindDescriptor(DescriptorId id) const {
  const Lock lock(mutex_);
  for (const Descriptor& descriptor : descriptors_) {
    if (descriptor.id == id) return descriptor.fd;
  }
  return absl::NotFoundError("memfd is unknown; pass the descriptor over memory.sock first");
}

absl::StatusOr<RegionId> Regions::Register(RegionId wanted, const std::vector<DescriptorId>& memfds,
                                           Layout layout) {
  if (memfds.empty() || memfds.size() > kMaxBuffersPerRegion) {
    return Invalid("buffers has {} entries; it must have 1 to {}", memfds.size(),
                   kMaxBuffersPerRegion);
  }
  std::vector<Mapping> buffers;
  std::vector<Bytes> sizes;
  for (size_t i = 0; i < memfds.size(); ++i) {
    const auto fd = FindDescriptor(memfds[i]);
    absl::StatusOr<Mapping> mapping = fd.ok() ? MapMemfd((*fd)->get()) : fd.status();
    if (!mapping.ok()) return Within(fmt::format("buffers[{}]", i), mapping.status());
    sizes.push_back(mapping->size());
    buffers.push_back(*std::move(mapping));
  }
  KVTIER_ASSIGN_OR_RETURN(Geometry geometry, Geometry::Create(std::move(layout), std::move(sizes)));
  auto region = std::make_shared<const Region>(Region{std::move(buffers), std::move(geometry)});

  const RegionId id = wanted == RegionId{} ? RegionId{RandomId()} : wanted;
  const Lock lock(mutex_);
  if (regions_.size() >= kMaxRegionsPerWorker && !regions_.contains(id)) {
    return Error(Code::kResourceExhausted,
                 "this worker has {} regions, which is the limit; unregister some",
                 kMaxRegionsPerWorker);
  }
  regions_.try_emplace(id, region);
  std::erase_if(descriptors_, [&](const Descriptor& descriptor) {
    return std::count(memfds.begin(), memfds.end(), descriptor.id) > 0;
  });
  return id;
}

absl::Status Regions::Unregister(RegionId id) {
  std::shared_ptr<const Region> region;  // Unmapped after the lock is released.
  const Lock lock(mutex_);
  auto found = regions_.extract(id);
  if (found.empty()) return UnknownRegion();
  region = std::move(found.mapped());
  return absl::OkStatus();
}

absl::StatusOr<std::shared_ptr<const Region>> Regions::Find(RegionId id) const {
  const Lock lock(mutex_);
  const auto found = regions_.find(id);
  if (found == regions_.end()) return UnknownRegion();
  return found->second;
}

size_t Regions::size() const {
  const Lock lock(mutex_);
  return regions_.size();
}

}  // namespace kvtier::daemon
