#include "client/device_staging.h"

#include <algorithm>

#include "base/enum_array.h"
#include "base/errors.h"
#include "base/limits.h"
#include "client/staging.h"
#include "gpu/vmm.h"

namespace kvtier::client {
namespace {

constexpr std::chrono::milliseconds kCancellationPoll{20};

}  // namespace

DeviceStaging::DeviceStaging(const Session& session, const RegionState& region, std::string reason)
    : session_(session),
      connection_(region.connection),
      device_(*region.device()),
      reason_(std::move(reason)) {
  if (auto kernel = gpu::CopyKernel::Load(device_); kernel.ok()) kernel_ = *std::move(kernel);
  for (Pool& pool : pools_) {
    while (pool.idle.size() < kAreasPerUse) pool.idle.push_back(std::make_unique<Area>());
  }
}

absl::StatusOr<std::shared_ptr<DeviceStaging>> DeviceStaging::Create(const Session& session,
                                                                     const RegionState& region,
                                                                     std::string reason,
                                                                     Time deadline) {
  std::shared_ptr<DeviceStaging> staging(new DeviceStaging(session, region, std::move(reason)));
  KVTIER_RETURN_IF_ERROR(
      staging->Take(Use::kLoad, kStagingBatch, /*wait=*/true, deadline, Canceller()).status());
  return staging;
}

absl::StatusOr<std::unique_ptr<DeviceStaging::Area>> DeviceStaging::AwaitTurn(
    Use use, bool wait, Time deadline, const Canceller& canceller) {
  const Lock lock(mutex_);
  Pool& pool = pools_[Index(use)];
  absl::Status status;
  pool.waiting.push_back(&status);
  const auto has_turn = [&] { return !pool.idle.empty() && pool.waiting.front() == &status; };
  while (wait && status.ok() && !has_turn()) {
    changed_.Wait(mutex_, std::min(deadline, Clock::now() + kCancellationPoll));
    if (canceller.cancelled()) status = absl::CancelledError("the call was cancelled");
    if (Clock::now() >= deadline)
      status = absl::DeadlineExceededError("no staging area came free by the deadline");
  }
  std::unique_ptr<Area> area;
  if (status.ok() && has_turn()) {
    area = std::move(pool.idle.front());
    pool.idle.pop_front();
  }
  std::erase(pool.waiting, &status);
  changed_.NotifyAll();
  if (!status.ok()) return status;
  return area;
}

absl::StatusOr<std::shared_ptr<DeviceStaging::Area>> DeviceStaging::Take(
    Use use, Bytes size, bool wait, Time deadline, const Canceller& canceller) {
  KVTIER_ASSIGN_OR_RETURN(std::unique_ptr<Area> idle, AwaitTurn(use, wait, deadline, canceller));
  if (!idle) return nullptr;
  std::shared_ptr<Area> area(idle.release(), [self = shared_from_this(), use](Area* returned) {
    if (returned->stream.handle != nullptr) {
      const gpu::Device::Scope scope(self->device_);
      gpu::cuda::api().StreamSynchronize(returned->stream.handle);
    }
    returned->in_use.clear();
    const Lock lock(self->mutex_);
    self->pools_[Index(use)].idle.emplace_front(returned);
    self->changed_.NotifyAll();
  });
  KVTIER_RETURN_IF_ERROR(Prepare(*area, std::max(size, kStagingBatch), deadline));
  return area;
}

absl::Status DeviceStaging::obstacle() {
  const Lock lock(mutex_);
  return obstacle_;
}

absl::Status DeviceStaging::Prepare(Area& area, Bytes size, Time deadline) {
  if (area.stream.handle == nullptr) {
    KVTIER_ASSIGN_OR_RETURN(area.stream, gpu::Stream::Create(device_));
  }
  absl::Status status;
  if (area.memory.size < size) status = Replace(area, size, obstacle().ok());
  if (status.ok() && !area.is_registered) status = Register(area, deadline);
  if (!area.host && absl::IsFailedPrecondition(status)) {
    {
      const Lock lock(mutex_);
      obstacle_ = status;
    }
    KVTIER_RETURN_IF_ERROR(Replace(area, size, /*on_device=*/false));
    status = Register(area, deadline);
  }
  // Until it can be pinned, the area still works, slowly.
  if (area.host && area.memory.owner.use_count() == 0)
    area.memory = gpu::Memory::Pin(device_, area.host->bytes()).value_or(area.memory);
  return status;
}

// Fails with kFailedPrecondition where host memory would do.
absl::Status DeviceStaging::Replace(Area& area, Bytes size, bool on_device) {
  area.is_registered = false;
  area.region = nullptr;
  area.memory = {};
  area.host.reset();
  if (!on_device) {
    KVTIER_ASSIGN_OR_RETURN(SharedMemory host, SharedMemory::Create(size));
    KVTIER_ASSIGN_OR_RETURN(area.region, NewRegion(connection_.lock(), {host.buffer()}, {}));
    area.memory = {gpu::AddressOf(host.bytes().data()), size};
    area.host = std::move(host);
    return absl::OkStatus();
  }
  const absl::StatusOr<gpu::Memory> memory = gpu::AllocateShareable(device_, size);
  if (!memory.ok()) {
    return Error(Code::kFailedPrecondition, "no shareable device memory can be allocated: {}",
                 Message(memory.status()));
  }
  KVTIER_ASSIGN_OR_RETURN(
      area.region, NewRegion(connection_.lock(),
                             {Buffer::Device(gpu::PointerTo(memory->address), memory->size)}, {}));
  area.memory = *memory;
  return absl::OkStatus();
}

absl::Status DeviceStaging::Register(Area& area, Time deadline) {
  std::string reason = reason_;
  if (const absl::Status why = obstacle(); area.host && Message(why) != reason)
    reason += fmt::format("; {}", Message(why));
  v1::Staging mark;
  mark.set_device(device_.uuid());
  mark.set_reason(reason.substr(0, kMaxReasonBytes));
  absl::Status status = session_.SendRegister(*area.region, &mark, deadline);
  area.is_registered = status.ok();
  return status;
}

absl::StatusOr<gpu::Event> DeviceStaging::Copy(Area& area, std::span<const gpu::Piece> pieces) {
  KVTIER_USE_DEVICE(device_);
  Bytes total;
  for (const gpu::Piece& piece : pieces) total += Bytes(piece.size);
  const bool reachable = area.memory.owner.use_count() > 0;
  const bool dma_keeps_up = area.host && total >= gpu::kSmallestPieceForDma * pieces.size();
  KVTIER_RETURN_IF_ERROR(kernel_ && reachable && !dma_keeps_up
                             ? kernel_->Launch(pieces, area.stream.handle, area.in_use)
                             : gpu::CopyByDma(pieces, area.stream.handle, /*batch=*/reachable));
  return gpu::Event::After(device_, area.stream.handle);
}

absl::Status DeviceStaging::Unregister(Time deadline) {
  std::vector<uint64_t> regions;
  {
    const Lock lock(mutex_);
    for (const Pool& pool : pools_) {
      for (const auto& area : pool.idle) {
        if (area->region) regions.push_back(area->region->id);
      }
    }
  }
  absl::Status status;
  for (const uint64_t id : regions) status.Update(session_.SendUnregister(id, deadline));
  return status;
}

}  // namespace kvtier::client
