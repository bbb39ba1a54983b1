// Register and Unregister.
#include <algorithm>

#include "base/errors.h"
#include "base/limits.h"
#include "daemon/rpc/calls.h"
#include "proto/convert.h"

namespace kvtier::daemon {
namespace {

constexpr std::chrono::seconds kTimeToUnmap{5};

std::vector<DescriptorId> DescriptorsIn(const v1::RegisterRequest& request) {
  std::vector<DescriptorId> ids;
  for (const v1::Buffer& buffer : request.buffers()) {
    if (buffer.has_memfd()) ids.push_back(DescriptorId{buffer.memfd()});
    for (const v1::CudaVmm::Chunk& chunk : buffer.cuda_vmm().chunks())
      ids.push_back(DescriptorId{chunk.descriptor_id()});
  }
  return ids;
}

absl::StatusOr<BufferSource> SourceOf(const Worker& worker, const v1::Buffer& buffer) {
  BufferSource source;
  const auto add_descriptor = [&](uint64_t id, Bytes size) -> absl::Status {
    KVTIER_ASSIGN_OR_RETURN(auto fd, worker.regions.FindDescriptor(DescriptorId{id}));
    source.descriptors.push_back({std::move(fd), size});
    return absl::OkStatus();
  };
  if (buffer.has_memfd()) {
    KVTIER_RETURN_IF_ERROR(add_descriptor(buffer.memfd(), {}));
  } else if (buffer.has_cuda_ipc()) {
    const v1::CudaIpc& ipc = buffer.cuda_ipc();
    source = {BufferSource::Kind::kCudaIpc,
              {},
              ipc.device(),
              ipc.handle(),
              {Bytes(ipc.offset_bytes()), Bytes(ipc.size_bytes())}};
  } else if (buffer.has_cuda_vmm()) {
    const v1::CudaVmm& vmm = buffer.cuda_vmm();
    source = {BufferSource::Kind::kCudaVmm,
              {},
              vmm.device(),
              {},
              {Bytes(vmm.offset_bytes()), Bytes(vmm.size_bytes())}};
    for (const v1::CudaVmm::Chunk& chunk : vmm.chunks())
      KVTIER_RETURN_IF_ERROR(add_descriptor(chunk.descriptor_id(), Bytes(chunk.size_bytes())));
  } else {
    return Invalid("it names no memory");
  }
  return source;
}

absl::Status Register(RegionMapper& mapper, Worker& worker, const v1::RegisterRequest& request,
                      RegionId id) {
  if (request.buffers().empty() ||
      static_cast<size_t>(request.buffers_size()) > kMaxBuffersPerRegion) {
    return Invalid("buffers has {} entries; it must have 1 to {}", request.buffers_size(),
                   kMaxBuffersPerRegion);
  }
  RegionSource source{.layout = FromProto(request.layout())};
  KVTIER_ASSIGN_OR_RETURN(source.claim, worker.regions.Announce(id));
  for (const v1::Buffer& buffer : request.buffers()) {
    absl::StatusOr<BufferSource> found = SourceOf(worker, buffer);
    if (!found.ok())
      return Within(fmt::format("buffers[{}]", source.buffers.size()), found.status());
    source.buffers.push_back(*std::move(found));
  }
  if (request.flags_memfd() != 0) {
    KVTIER_ASSIGN_OR_RETURN(source.flags,
                            worker.regions.FindDescriptor(DescriptorId{request.flags_memfd()}));
  }
  if (request.has_staging()) {
    const v1::Staging& staging = request.staging();
    if (staging.device().size() > kMaxNameBytes || staging.reason().size() > kMaxReasonBytes) {
      return Invalid("staging: device may have {} bytes, and reason {}", kMaxNameBytes,
                     kMaxReasonBytes);
    }
    source.staging = {.device = staging.device(), .reason = staging.reason()};
  }
  KVTIER_ASSIGN_OR_RETURN(const auto region, mapper.Map(std::move(source)));
  return worker.regions.Add(id, region);
}

}  // namespace

absl::Status Serve(Driver& driver, const v1::RegisterRequest& request, v1::RegisterReply& reply) {
  KVTIER_ASSIGN_OR_RETURN(const auto worker, driver.FindWorker(request.worker_token()));
  reply.set_region(request.region() == 0 ? RandomId() : request.region());
  std::vector<DescriptorId> used = DescriptorsIn(request);
  absl::Status status = used.size() > kMaxDescriptorsPerRegion
                            ? Invalid("the region has more than {} chunks, which is the limit",
                                      kMaxDescriptorsPerRegion)
                            : Register(driver.mapper(), *worker, request, RegionId{reply.region()});
  // A descriptor of device memory keeps that memory allocated, so a refusal closes it too.
  used.push_back(DescriptorId{request.flags_memfd()});
  if (status.ok() || !std::ranges::all_of(request.buffers(), &v1::Buffer::has_memfd))
    worker->regions.CloseDescriptors(used);
  return status;
}

absl::Status Serve(Driver& driver, const v1::UnregisterRequest& request,
                   v1::UnregisterReply& /*reply*/) {
  KVTIER_ASSIGN_OR_RETURN(const auto worker, driver.FindWorker(request.worker_token()));
  KVTIER_ASSIGN_OR_RETURN(const std::weak_ptr<void> mapped,
                          worker->regions.Remove(RegionId{request.region()}));
  for (const Time deadline = Clock::now() + kTimeToUnmap; !mapped.expired();
       std::this_thread::sleep_for(std::chrono::milliseconds(1))) {
    if (Clock::now() > deadline)
      return absl::FailedPreconditionError(
          "region is still in use by a transfer; end that and call Unregister again");
  }
  return absl::OkStatus();
}

}  // namespace kvtier::daemon
