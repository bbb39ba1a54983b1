#include "daemon/transfer/regions.h"

#include "base/errors.h"
#include "base/limits.h"

namespace kvtier::daemon {
namespace {

// Far more than the calls that can be under way.
constexpr size_t kMostRemembered = 16 * kMaxRegionsPerWorker;

absl::Status Removed() { return Invalid("region has been unregistered; choose a new id"); }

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
  // Abandoned registrations leave descriptors behind, so the oldest gives way. One
  // region can need all of its chunks and its flags.
  if (latest_descriptors_.size() > kMaxDescriptorsPerRegion + 1) {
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

void Regions::CloseDescriptors(const std::vector<DescriptorId>& ids) {
  const Lock lock(mutex_);
  for (const DescriptorId id : ids) descriptors_.erase(id);
}

absl::StatusOr<std::shared_ptr<void>> Regions::Announce(RegionId id) {
  const Lock lock(mutex_);
  if (removed_.contains(id)) return Removed();
  absl::erase_if(claims_, [](const auto& entry) { return entry.second.expired(); });
  std::shared_ptr<void> claim = claims_[id].lock();
  if (!claim) claims_[id] = claim = std::make_shared<char>();
  return claim;
}

absl::Status Regions::Add(RegionId id, const std::shared_ptr<const Region>& region) {
  const Lock lock(mutex_);
  if (removed_.contains(id) || cleared_) return Removed();
  if (regions_.size() >= kMaxRegionsPerWorker && !regions_.contains(id)) {
    return Error(Code::kResourceExhausted,
                 "this worker has {} regions, which is the limit; unregister some",
                 kMaxRegionsPerWorker);
  }
  regions_.try_emplace(id, region);
  return absl::OkStatus();
}

absl::StatusOr<std::weak_ptr<void>> Regions::Remove(RegionId id) {
  const Lock lock(mutex_);
  if (removed_.insert(id).second) latest_removed_.push_back(id);
  if (latest_removed_.size() > kMostRemembered) {
    removed_.erase(latest_removed_.front());
    latest_removed_.pop_front();
  }
  const auto found = claims_.find(id);
  if (found == claims_.end() || found->second.expired()) return UnknownRegion();
  regions_.erase(id);
  return found->second;
}

void Regions::Clear() {
  const Lock lock(mutex_);
  cleared_ = true;
  regions_.clear();
  descriptors_.clear();
}

absl::StatusOr<std::shared_ptr<const Region>> Regions::Find(RegionId id) const {
  const Lock lock(mutex_);
  const auto found = regions_.find(id);
  if (found == regions_.end()) return UnknownRegion();
  return found->second;
}

const GpuPort* Regions::OnlyPort() const {
  const Lock lock(mutex_);
  const GpuPort* only = nullptr;
  for (const auto& [id, region] : regions_) {
    if (region->port == nullptr) continue;
    if (only != nullptr && only != region->port) return nullptr;
    only = region->port;
  }
  return only;
}

std::optional<NumaIndex> Regions::OnlyNumaNode() const {
  const Lock lock(mutex_);
  std::optional<NumaIndex> only;
  for (const auto& [id, region] : regions_) {
    if (!region->numa_node) continue;
    if (only && only != region->numa_node) return std::nullopt;
    only = region->numa_node;
  }
  return only;
}

std::set<Region::Path> Regions::Paths() const {
  const Lock lock(mutex_);
  std::set<Region::Path> paths;
  for (const auto& [id, region] : regions_) {
    if (region->path) paths.insert(*region->path);
  }
  return paths;
}

size_t Regions::size() const {
  const Lock lock(mutex_);
  return regions_.size();
}

}  // namespace kvtier::daemon
