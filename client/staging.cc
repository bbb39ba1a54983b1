#include "client/staging.h"

#include <algorithm>
#include <bit>

#include "base/errors.h"
#include "client/connection.h"

namespace kvtier::client {
namespace {

constexpr size_t kMostIdleAreas = 4;

}  // namespace

absl::StatusOr<Staging::Area> Staging::Take(Bytes size) {
  {
    const Lock lock(mutex_);
    const auto fit = std::find_if(idle_.begin(), idle_.end(), [&](const Area& area) {
      return area.memory.bytes().size() >= size.count();
    });
    if (fit != idle_.end()) {
      Area area = std::move(*fit);
      idle_.erase(fit);
      return area;
    }
  }
  // Rounded up, so that slowly growing requests do not each need a new area.
  const Bytes rounded = size > kStagingBatch ? size : Bytes(std::bit_ceil(size.count()));
  KVTIER_ASSIGN_OR_RETURN(SharedMemory memory, SharedMemory::Create(rounded));
  KVTIER_ASSIGN_OR_RETURN(Region region, NewRegion(connection_, {memory.buffer()}, {}));
  return Area{std::move(memory), std::move(region)};
}

void Staging::GiveBack(Area area) {
  const Lock lock(mutex_);
  idle_.push_back(std::move(area));
  std::sort(idle_.begin(), idle_.end(), [](const Area& a, const Area& b) {
    return a.memory.bytes().size() < b.memory.bytes().size();
  });
  if (idle_.size() > kMostIdleAreas) idle_.erase(idle_.begin());
}

}  // namespace kvtier::client
