#include "client/staging.h"

#include <bit>

#include "base/errors.h"
#include "client/region.h"

namespace kvtier::client {
namespace {

constexpr size_t kMostIdleAreas = 4;

}  // namespace

absl::StatusOr<Staging::Area> Staging::Take(Bytes size) {
  {
    const Lock lock(mutex_);
    if (const auto fit = idle_.lower_bound(size); fit != idle_.end())
      return std::move(idle_.extract(fit).mapped());
  }
  // Rounded up, so that slowly growing requests do not each need a new area.
  const Bytes rounded = size > kStagingBatch ? size : Bytes(std::bit_ceil(size.count()));
  KVTIER_ASSIGN_OR_RETURN(SharedMemory memory, SharedMemory::Create(rounded));
  KVTIER_ASSIGN_OR_RETURN(Region region, NewRegion(connection_, {memory.buffer()}, {}));
  return Area{std::move(memory), std::move(region)};
}

void Staging::GiveBack(Area area) {
  const Lock lock(mutex_);
  const Bytes size(area.memory.bytes().size());
  idle_.emplace(size, std::move(area));
  if (idle_.size() > kMostIdleAreas) idle_.erase(idle_.begin());
}

}  // namespace kvtier::client
