#include "daemon/transfer/regions.h"

#include "base/errors.h"
#include "base/limits.h"

namespace kvtier::daemon {
namespace {

absl::Status UnknownRegion() {
  return absl::NotFoundError("region is unknown; this worker must get it from Register");
}

}  // namespace

absl::StatusOr<DescriptorId> Regions::AddDescriptor(UniqueFd fd) {
  if (!fd.valid()) return Invalid("the packet carries no descriptor");
  const DescriptorId id{RandomId()};
  const Lock lock(mutex_);
  descriptors_[id] = std::make_shared<UniqueFd>(std::move(fd));
  latest_descriptors_.push_back(id);
  // Refused and abandoned registrations leave descriptors behind, so the oldest gives way.
  if (latest_descriptors_.size() > kMaxDescriptorsPerRegion) {
    descriptors_.erase(latest_descriptors_.front());
    latest_descriptors_.pop_front();
  }
  return id;
}

absl::StatusOr<std::shared_ptr<const UniqueFd>> Regions::FindDescriptor(DescriptorId id) const {
  const Lock lock(mutex_);
  const auto found = descriptors_.find(id);
  if (found == descriptors_.end())
    return absl::NotFoundError("the descriptor is unknown; pass it over memory.sock first");
  return found->second;
}

absl::Status Regions::Add(RegionId id, const std::shared_ptr<const Region>& region,
                          const std::vector<DescriptorId>& used) {
  const Lock lock(mutex_);
  if (regions_.size() >= kMaxRegionsPerWorker && !regions_.contains(id)) {
    return Error(Code::kResourceExhausted,
                 "this worker has {} regions, which is the limit; unregister some",
                 kMaxRegionsPerWorker);
  }
  regions_.try_emplace(id, region);
  for (const DescriptorId descriptor : used) descriptors_.erase(descriptor);
  return absl::OkStatus();
}

absl::StatusOr<std::weak_ptr<void>> Regions::Remove(RegionId id) {
  const Lock lock(mutex_);
  absl::erase_if(leaving_, [](const auto& entry) { return entry.second.expired(); });
  if (const auto removed = regions_.extract(id)) leaving_[id] = removed.mapped()->mapped;
  const auto found = leaving_.find(id);
  if (found == leaving_.end()) return UnknownRegion();
  return found->second;
}

void Regions::Clear() {
  const Lock lock(mutex_);
  regions_.clear();
  descriptors_.clear();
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
