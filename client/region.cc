#include "client/region.h"

#include <fcntl.h>

#include <algorithm>

#include "base/errors.h"
#include "base/limits.h"
#include "client/connection.h"
#include "storage/copy/geometry.h"

namespace kvtier::client {
namespace {

struct Buffers {
  absl::StatusOr<Bytes> Add(const Buffer& buffer) {
    if (buffer.address != nullptr) {
      KVTIER_ASSIGN_OR_RETURN(gpu::Export described, gpu::Describe(buffer.address, buffer.size));
      return on_device.emplace_back(std::move(described)).size;
    }
    KVTIER_RETURN_IF_ERROR(CheckShareable(buffer.fd));
    if (!memfds.emplace_back(fcntl(buffer.fd, F_DUPFD_CLOEXEC, 0)).valid())
      return SystemError(errno, "cannot duplicate the memfd");
    return FileSize(buffer.fd);
  }

  bool mixed() const {
    return !on_device.empty() &&
           (!memfds.empty() || on_device.back().device != on_device.front().device);
  }

  std::vector<UniqueFd> memfds;
  std::vector<gpu::Export> on_device;
};

}  // namespace

RegionState::~RegionState() {
  const auto alive = connection.lock();
  if (!alive || unregistered) return;
  // No deadline: a stalled daemon must still let go of the memory when it wakes.
  alive->PostIfAttached(
      [gone = id](Session& session) { session.Unregister(gone, Time::max()).IgnoreError(); });
}

absl::StatusOr<Region> NewRegion(const std::shared_ptr<Connection>& connection,
                                 const std::vector<Buffer>& buffers, const Layout& layout) {
  if (buffers.empty() || buffers.size() > kMaxBuffersPerRegion) {
    return Invalid("buffers has {} entries; it must have 1 to {}", buffers.size(),
                   kMaxBuffersPerRegion);
  }
  Buffers checked;
  std::vector<Bytes> sizes;
  for (const Buffer& buffer : buffers) {
    absl::StatusOr<Bytes> size = checked.Add(buffer);
    if (size.ok() && checked.mixed())
      size = Invalid("a region's buffers must all be in host memory or all on one GPU");
    if (!size.ok()) return Within(fmt::format("buffers[{}]", sizes.size()), size.status());
    sizes.push_back(*size);
  }
  KVTIER_RETURN_IF_ERROR(Geometry::Create(layout, sizes).status());
  return Region(new RegionState{connection, RandomId(), std::move(checked.memfds),
                                std::move(checked.on_device), layout});
}

absl::StatusOr<TransferEvents> TransferEvents::Prepare(const std::vector<Placement>& placements,
                                                       void* stream, uint32_t layers) {
  TransferEvents events;
  const Region& region = placements.front().region;
  if (!region || region->device_buffers.empty()) {
    if (layers > 0)
      return Invalid("layers is {}, but only device regions load layer by layer", layers);
    return events;
  }
  if (layers > region->layout.planes.size())
    return Invalid("layers is {}, but the region has {} planes", layers,
                   region->layout.planes.size());
  const gpu::Device& device = *region->device_buffers.front().device;
  KVTIER_USE_DEVICE(device);
  if (!std::all_of(region->device_buffers.begin(), region->device_buffers.end(),
                   gpu::IsStillMapped)) {
    return absl::FailedPreconditionError(
        "the region's memory has been unmapped or replaced since Register; unregister it and "
        "register it again");
  }
  KVTIER_ASSIGN_OR_RETURN(events.after, gpu::BorrowEvent(device));
  KVTIER_RETURN_IF_ERROR(events.after->Record(static_cast<gpu::cuda::Stream>(stream)));
  events.layers.resize(layers);
  for (auto& event : events.layers) {
    KVTIER_ASSIGN_OR_RETURN(event, gpu::BorrowEvent(device));
  }
  return events;
}

}  // namespace kvtier::client
