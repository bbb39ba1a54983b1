#include "client/session.h"

#include <sys/socket.h>

#include "base/errors.h"
#include "base/runtime_dir.h"
#include "base/sha256.h"
#include "proto/convert.h"

namespace kvtier::client {
namespace {

constexpr std::chrono::seconds kHandshakeTime{5};
constexpr std::chrono::seconds kCancelTime{10};
constexpr std::chrono::milliseconds kCancelRetryTime{50};

}  // namespace

absl::StatusOr<std::shared_ptr<Session>> Session::Attach(const ClientOptions& options,
                                                         const std::shared_ptr<Canceller>& closer) {
  KVTIER_ASSIGN_OR_RETURN(Channel channel,
                          Channel::Connect(SocketPath(options.runtime_dir, kCacheSocket), closer));
  const std::shared_ptr<Session> session(
      new Session(options.runtime_dir, std::move(channel), closer));
  session->attachment_ = session->channel_.Open("/kvtier.v1.Cache/Attach", Time::max());
  v1::AttachRequest request;
  request.set_worker_name(options.worker_name);
  session->attachment_->Write(request);
  if (!session->attachment_->Read(session->attached_)) return session->AwaitEnd();
  KVTIER_ASSIGN_OR_RETURN(
      MemoryAnswer answer,
      session->AskForMemory(v1::MEMORY_ACTION_GET_EXIT_SIGNAL, -1, Clock::now() + kHandshakeTime));
  session->exit_signal_ = std::move(answer.fd);
  return session;
}

absl::Status Session::AwaitEnd() {
  for (v1::AttachReply later; attachment_->Read(later);) {
  }
  const absl::Status status = attachment_->Finish();
  const Lock lock(mutex_);
  mapped_tiers_ = {};  // A dead daemon's memory is freed only when the last mapping goes.
  return status.ok() || absl::IsCancelled(status) ? absl::UnavailableError("the daemon has stopped")
                                                  : status;
}

absl::StatusOr<Session::MemoryAnswer> Session::AskForMemory(v1::MemoryAction action, int fd,
                                                            Time deadline) const {
  v1::MemoryRequest request;
  request.set_worker_token(token());
  request.set_action(action);
  KVTIER_ASSIGN_OR_RETURN(const UniqueFd socket,
                          ConnectToDaemon(SocketPath(runtime_dir_, kMemorySocket), SOCK_SEQPACKET));
  KVTIER_RETURN_IF_ERROR(SendPacket(socket.get(), request.SerializeAsString(), fd));
  while (Clock::now() < deadline &&
         !WaitReadable(socket.get(), std::min(deadline, Clock::now() + kCancelRetryTime))) {
    if (closer_->cancelled()) return absl::CancelledError("the client has been destroyed");
  }
  KVTIER_ASSIGN_OR_RETURN(Packet packet, ReceivePacket(socket.get(), deadline));
  v1::MemoryReply reply;
  if (!reply.ParseFromString(packet.bytes))
    return absl::InternalError("the answer on memory.sock is not a MemoryReply");
  if (reply.code() != 0) return absl::Status(static_cast<Code>(reply.code()), reply.message());
  return MemoryAnswer{reply.descriptor_id(), std::move(packet.fd)};
}

absl::Status Session::Open(NamespaceState& space, Time deadline) {
  {
    const Lock lock(mutex_);
    const auto opened = generations_.find(space.digest);
    if (opened != generations_.end() && opened->second == space.generation) return absl::OkStatus();
  }
  v1::OpenNamespaceRequest request;
  ToProto(space.spec, request);
  if (space.generation != NamespaceState::kUnknown)
    request.set_expected_generation(space.generation);
  v1::OpenNamespaceReply reply;
  KVTIER_RETURN_IF_ERROR(Call("/kvtier.v1.Cache/OpenNamespace", request, reply, deadline));
  space.generation = reply.generation();
  const Lock lock(mutex_);
  generations_[space.digest] = reply.generation();
  return absl::OkStatus();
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
    KVTIER_ASSIGN_OR_RETURN(const MemoryAnswer answer,
                            AskForMemory(v1::MEMORY_ACTION_GIVE_BUFFER, fd.get(), deadline));
    v1::CudaVmm::Chunk& added = *out.mutable_cuda_vmm()->add_chunks();
    added.set_descriptor_id(answer.descriptor_id);
    added.set_size_bytes(chunk.size.count());
  }
  return absl::OkStatus();
}

absl::Status Session::Register(const RegionState& region, Time deadline) {
  if (region.unregistered) return Invalid("the region has been unregistered");
  {
    const Lock lock(mutex_);
    if (regions_.contains(region.id)) return absl::OkStatus();
  }
  v1::RegisterRequest request;
  request.set_region(region.id);
  ToProto(region.layout, *request.mutable_layout());
  for (const UniqueFd& memfd : region.memfds) {
    KVTIER_ASSIGN_OR_RETURN(const MemoryAnswer answer,
                            AskForMemory(v1::MEMORY_ACTION_GIVE_BUFFER, memfd.get(), deadline));
    request.add_buffers()->set_memfd(answer.descriptor_id);
  }
  for (const gpu::Export& buffer : region.device_buffers)
    KVTIER_RETURN_IF_ERROR(Describe(buffer, *request.add_buffers(), deadline));
  v1::RegisterReply reply;
  KVTIER_RETURN_IF_ERROR(Call("/kvtier.v1.Cache/Register", request, reply, deadline));
  const Lock lock(mutex_);
  regions_.insert(region.id);
  return absl::OkStatus();
}

// Sent even if Register seemed to fail, since it may only have timed out.
absl::Status Session::Unregister(uint64_t region, Time deadline) {
  {
    const Lock lock(mutex_);
    regions_.erase(region);
  }
  v1::UnregisterRequest request;
  request.set_region(region);
  v1::UnregisterReply reply;
  const absl::Status status = Call("/kvtier.v1.Cache/Unregister", request, reply, deadline);
  return absl::IsNotFound(status) ? absl::OkStatus() : status;
}

absl::StatusOr<std::shared_ptr<const std::byte>> Session::MapArena(Time deadline) const {
  KVTIER_ASSIGN_OR_RETURN(const MemoryAnswer answer,
                          AskForMemory(v1::MEMORY_ACTION_GET_ARENA, -1, deadline));
  KVTIER_ASSIGN_OR_RETURN(const Bytes size, FileSize(answer.fd.get()));
  KVTIER_ASSIGN_OR_RETURN(Mapping mapping,
                          Mapping::Create(answer.fd.get(), size, Mapping::Access::kRead));
  const auto owner = std::make_shared<Mapping>(std::move(mapping));
  return std::shared_ptr<const std::byte>(owner, owner->data());
}

absl::StatusOr<std::shared_ptr<const std::byte>> Session::MapGpuPool() const {
  if (!attached_.has_gpu_pool())
    return absl::PermissionDeniedError("the daemon runs without --share-gpu-pool; use Load");
  KVTIER_ASSIGN_OR_RETURN(const gpu::Device* device,
                          gpu::Device::Find(attached_.gpu_pool().device()));
  KVTIER_ASSIGN_OR_RETURN(const gpu::Memory pool,
                          gpu::Memory::OpenIpc(*device, attached_.gpu_pool().handle()));
  return std::shared_ptr<const std::byte>(pool.owner, gpu::PointerTo(pool.address));
}

absl::StatusOr<std::shared_ptr<const std::byte>> Session::MapTier(Tier tier, Time deadline) {
  {
    const Lock lock(mutex_);
    if (mapped_tiers_[tier]) return mapped_tiers_[tier];
  }
  KVTIER_ASSIGN_OR_RETURN(auto mapped, tier == Tier::kGpu ? MapGpuPool() : MapArena(deadline));
  const Lock lock(mutex_);
  return mapped_tiers_[tier] = std::move(mapped);
}

absl::Status Session::Describe(const Namespace& space, KeySpan keys, v1::Chain& out,
                               Time deadline) {
  if (!space) return Invalid("the namespace is null; get it from Client::Open");
  out.set_namespace_id(std::string(AsText(space->digest)));
  out.set_keys(std::string(keys.packed));
  out.set_key_bytes(keys.key_bytes);
  KVTIER_RETURN_IF_ERROR(Open(*space, deadline));
  out.set_generation(space->generation);
  return absl::OkStatus();
}

absl::Status Session::Describe(const std::vector<Placement>& placements,
                               google::protobuf::RepeatedPtrField<v1::Placement>& out,
                               Time deadline) {
  for (const Placement& placement : placements) {
    if (!placement.region)
      return Invalid("placements[{}]: the region is null; get it from Client::Register",
                     out.size());
    KVTIER_RETURN_IF_ERROR(Register(*placement.region, deadline));
    v1::Placement& added = *out.Add();
    added.set_position(placement.position);
    added.set_group(placement.group);
    added.set_region(placement.region->id);
    ToProto(placement.footprint, added);
  }
  return absl::OkStatus();
}

bool Session::Release(uint64_t lease, Time deadline) const {
  v1::ReleaseRequest request;
  request.set_lease(lease);
  v1::ReleaseReply reply;
  return Call("/kvtier.v1.Cache/Release", request, reply, deadline).ok() && reply.held();
}

bool Session::CancelTransfer(uint64_t transfer_id) const {
  v1::CancelRequest request;
  request.set_worker_token(token());
  request.set_boot_id(attached_.boot_id());
  request.set_transfer_id(transfer_id);
  v1::CancelReply reply;
  // A broken connection proves nothing: the daemon may still be there, and copying.
  for (absl::StatusOr<Channel> channel = channel_; !closer_->cancelled();) {
    if (channel.ok() &&
        channel->Call("/kvtier.v1.Cache/Cancel", request, reply, Clock::now() + kCancelTime).ok())
      return true;
    if (WaitReadable(exit_signal_.get(), Clock::now() + kCancelRetryTime)) return true;
    channel = Channel::Connect(SocketPath(runtime_dir_, kCacheSocket), closer_);
  }
  return false;
}

LoadResult FromProto(const v1::LoadResult& result) {
  return {result.valid_length(), kvtier::FromProto(result.shortfall()), absl::OkStatus(),
          kvtier::FromProto(result.timings())};
}

PublishResult FromProto(const v1::PublishResult& result) {
  PublishResult out{.timings = kvtier::FromProto(result.timings())};
  for (int i = 0; i < result.outcomes_size(); ++i)
    out.outcomes.push_back(kvtier::FromProto(result.outcomes(i)));
  return out;
}

}  // namespace kvtier::client
