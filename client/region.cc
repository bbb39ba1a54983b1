#include "client/region.h"

#include <fcntl.h>

#include "base/errors.h"
#include "base/limits.h"
#include "client/connection.h"
#include "gpu/flags.h"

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
  if (!alive || unmapped) return;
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
  KVTIER_ASSIGN_OR_RETURN(Geometry geometry, Geometry::Create(layout, sizes));
  const int flags =
      checked.on_device.empty() ? -1 : gpu::Flag::Memfd(*checked.on_device[0].device).value_or(-1);
  return Region(new RegionState{connection, RandomId(), std::move(checked.memfds),
                                std::move(checked.on_device), layout, std::move(geometry), flags});
}

}  // namespace kvtier::client
