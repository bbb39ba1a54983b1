// The half of Session that shares regions with the daemon, and chooses each one's path.

#include "base/errors.h"
#include "base/limits.h"
#include "base/size_text.h"
#include "client/device_staging.h"
#include "client/session.h"
#include "proto/convert.h"

namespace kvtier::client {
namespace {

// GCC 12's ThreadSanitizer misses a lock that is taken with a deadline on the steady clock.
std::chrono::system_clock::time_point OnSystemClock(Time deadline) {
  return std::chrono::system_clock::now() +
         std::min<Duration>(deadline - Clock::now(), std::chrono::days(365));
}

absl::Status NotInTime() {
  return absl::DeadlineExceededError("the daemon did not take a region in time");
}

// Why the daemon should not even be asked to map a device region; empty if it should.
std::string ReasonToStage(const RegionState& region, Bytes smallest_direct_piece) {
  for (const gpu::Export& buffer : region.device_buffers) {
    if (!buffer.obstacle.ok()) return std::string(Message(buffer.obstacle));
  }
  // Such a daemon would ignore `after`, and copy while the stream still uses the blocks.
  if (smallest_direct_piece == Bytes(0)) return "the daemon is too old to know flags";
  if (smallest_direct_piece == Bytes(UINT64_MAX)) return "the daemon runs with --gpu-copy staged";
  size_t chunks = 0;
  for (const gpu::Export& buffer : region.device_buffers) chunks += buffer.chunks.size();
  if (chunks >= kMaxDescriptorsPerRegion)
    return fmt::format("the memory consists of {} allocations, more than the daemon maps", chunks);
  const std::optional<Bytes> piece = region.geometry.MeanPiece();
  if (!piece || *piece >= smallest_direct_piece) return "";
  return fmt::format("pieces of {} are too small for DMA to fill the bus", FormatSize(*piece));
}

}  // namespace

absl::StatusOr<uint64_t> Session::Give(int fd, Time deadline) const {
  KVTIER_ASSIGN_OR_RETURN(const MemoryAnswer answer,
                          AskForMemory(v1::MEMORY_ACTION_GIVE_BUFFER, fd, deadline));
  return answer.descriptor_id;
}

absl::Status Session::Describe(const gpu::Export& buffer, v1::Buffer& out, Time deadline) const {
  const auto locate = [&](auto& memory) {
    memory.set_device(buffer.device->uuid());
    memory.set_offset_bytes(buffer.offset.count());
    memory.set_size_bytes(buffer.size.count());
  };
  if (buffer.chunks.empty()) {
    locate(*out.mutable_cuda_ipc());
    out.mutable_cuda_ipc()->set_handle(buffer.ipc_handle);
    return absl::OkStatus();
  }
  locate(*out.mutable_cuda_vmm());
  for (const gpu::Chunk& chunk : buffer.chunks) {
    KVTIER_ASSIGN_OR_RETURN(const UniqueFd fd, gpu::ExportChunk(*buffer.device, chunk));
    KVTIER_ASSIGN_OR_RETURN(const uint64_t id, Give(fd.get(), deadline));
    v1::CudaVmm::Chunk& added = *out.mutable_cuda_vmm()->add_chunks();
    added.set_descriptor_id(id);
    added.set_size_bytes(chunk.size.count());
  }
  return absl::OkStatus();
}

absl::Status Session::SendRegister(const RegionState& region, const v1::Staging* staging,
                                   Time deadline) const {
  v1::RegisterRequest request;
  request.set_region(region.id);
  ToProto(region.layout, *request.mutable_layout());
  for (const UniqueFd& memfd : region.memfds) {
    KVTIER_ASSIGN_OR_RETURN(const uint64_t id, Give(memfd.get(), deadline));
    request.add_buffers()->set_memfd(id);
  }
  for (const gpu::Export& buffer : region.device_buffers)
    KVTIER_RETURN_IF_ERROR(Describe(buffer, *request.add_buffers(), deadline));
  if (staging != nullptr) {
    *request.mutable_staging() = *staging;
  } else if (region.flags_memfd >= 0) {
    KVTIER_ASSIGN_OR_RETURN(const uint64_t id, Give(region.flags_memfd, deadline));
    request.set_flags_memfd(id);
  }
  v1::RegisterReply reply;
  return Call("/kvtier.v1.Cache/Register", request, reply, deadline);
}

absl::Status Session::SendUnregister(uint64_t region, Time deadline) const {
  v1::UnregisterRequest request;
  request.set_region(region);
  v1::UnregisterReply reply;
  const absl::Status status = Call("/kvtier.v1.Cache/Unregister", request, reply, deadline);
  return absl::IsNotFound(status) ? absl::OkStatus() : status;
}

std::shared_ptr<DeviceStaging> Session::StagingOn(const gpu::Device* device) {
  for (const auto& [id, staging] : regions_) {
    if (staging && &staging->device() == device) return staging;
  }
  return nullptr;
}

absl::StatusOr<std::shared_ptr<DeviceStaging>> Session::ChoosePath(const RegionState& region,
                                                                   Time deadline) {
  std::string reason = region.device() == nullptr
                           ? ""
                           : ReasonToStage(region, Bytes(attached_.smallest_direct_piece_bytes()));
  if (reason.empty()) {
    const absl::Status direct = SendRegister(region, nullptr, deadline);
    if (direct.ok()) return nullptr;
    if (region.device() == nullptr || !absl::IsFailedPrecondition(direct)) return direct;
    reason = Message(direct);
  }
  {
    const Lock lock(mutex_);
    if (auto shared = StagingOn(region.device())) return shared;
  }
  return DeviceStaging::Create(*this, region, std::move(reason), deadline);
}

absl::StatusOr<std::shared_ptr<DeviceStaging>> Session::Register(const RegionState& region,
                                                                 Time deadline) {
  // Most calls find the region in the first round, without waiting for another's Register.
  for (std::unique_lock changing(changing_regions_, std::defer_lock);;) {
    if (region.unregistered) return Invalid("the region has been unregistered");
    {
      const Lock lock(mutex_);
      if (const auto found = regions_.find(region.id); found != regions_.end())
        return found->second;
    }
    if (changing.owns_lock()) {
      KVTIER_ASSIGN_OR_RETURN(auto staging, ChoosePath(region, deadline));
      const Lock lock(mutex_);
      return regions_[region.id] = std::move(staging);
    }
    if (!changing.try_lock_until(OnSystemClock(deadline))) return NotInTime();
  }
}

absl::StatusOr<std::shared_ptr<DeviceStaging>> Session::Register(
    const std::vector<Placement>& placements, Time deadline) {
  std::shared_ptr<DeviceStaging> staging;
  const RegionState* previous = nullptr;
  for (const Placement& placement : placements) {
    if (std::exchange(previous, placement.region.get()) == placement.region.get()) continue;
    KVTIER_ASSIGN_OR_RETURN(auto own, Register(*placement.region, deadline));
    if (own) staging = std::move(own);
  }
  return staging;
}

// Sent even if Register seemed to fail, since it may only have timed out.
absl::Status Session::Unregister(uint64_t region, Time deadline) {
  std::shared_ptr<DeviceStaging> unused;
  {
    const std::unique_lock changing(changing_regions_, OnSystemClock(deadline));
    if (!changing.owns_lock()) return NotInTime();
    const Lock lock(mutex_);
    if (auto removed = regions_.extract(region)) unused = std::move(removed.mapped());
    if (unused && StagingOn(&unused->device())) unused = nullptr;
  }
  absl::Status status = SendUnregister(region, deadline);
  if (unused) status.Update(unused->Unregister(deadline));
  return status;
}

}  // namespace kvtier::client
