#include "client/session.h"

#include <sys/socket.h>

#include "base/errors.h"
#include "base/runtime_dir.h"
#include "base/sha256.h"
#include "gpu/vmm.h"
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
  // A dead daemon's memory is freed only when the last mapping goes. Those and the staging areas
  // are destroyed outside the lock, since CUDA may wait for the engine's work first.
  const auto unneeded = [this] {
    const Lock lock(mutex_);
    return std::pair(std::exchange(mapped_, {}), std::exchange(regions_, {}));
  }();
  return status.ok() || absl::IsCancelled(status) ? absl::UnavailableError("the daemon has stopped")
                                                  : status;
}

absl::StatusOr<Session::MemoryAnswer> Session::AskForMemory(v1::MemoryAction action, int fd,
                                                            Time deadline,
                                                            const std::string& device) const {
  v1::MemoryRequest request;
  request.set_device(device);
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
    OpenedNamespace& opened = namespaces_[space.digest];
    opened.users.insert(space.id);
    if (opened.generation == space.generation && opened.generation != NamespaceState::kUnknown)
      return absl::OkStatus();
    // One that is being closed may be this one, or the one whose place this one needs.
    while (closing_ > 0) {
      if (!closed_.Wait(mutex_, deadline))
        return absl::DeadlineExceededError("the daemon did not close a namespace in time");
    }
  }
  v1::OpenNamespaceRequest request;
  ToProto(space.spec, request);
  if (space.generation != NamespaceState::kUnknown)
    request.set_expected_generation(space.generation);
  v1::OpenNamespaceReply reply;
  KVTIER_RETURN_IF_ERROR(Call("/kvtier.v1.Cache/OpenNamespace", request, reply, deadline));
  space.generation = reply.generation();
  const Lock lock(mutex_);
  namespaces_[space.digest].generation = reply.generation();
  return absl::OkStatus();
}

void Session::Close(const Digest& digest, uint64_t user) {
  {
    const Lock lock(mutex_);
    const auto found = namespaces_.find(digest);
    if (found == namespaces_.end()) return;
    found->second.users.erase(user);
    if (!found->second.users.empty()) return;
    namespaces_.erase(found);
    ++closing_;
  }
  v1::CloseNamespaceRequest request;
  request.set_namespace_id(std::string(AsText(digest)));
  v1::CloseNamespaceReply reply;
  // No deadline: a call that timed out could still arrive after the namespace is opened again.
  Call("/kvtier.v1.Cache/CloseNamespace", request, reply, Time::max()).IgnoreError();
  const Lock lock(mutex_);
  --closing_;
  closed_.NotifyAll();
}

absl::StatusOr<std::shared_ptr<const std::byte>> Session::MapOnce(
    const std::string& device,
    absl::FunctionRef<absl::StatusOr<std::shared_ptr<const std::byte>>()> map) {
  {
    const Lock lock(mutex_);
    if (const auto found = mapped_.find(device); found != mapped_.end()) return found->second;
  }
  KVTIER_ASSIGN_OR_RETURN(auto mapped, map());
  const Lock lock(mutex_);
  return mapped_[device] = std::move(mapped);
}

absl::StatusOr<std::shared_ptr<const std::byte>> Session::MapArena(Time deadline) {
  return MapOnce("", [&]() -> absl::StatusOr<std::shared_ptr<const std::byte>> {
    KVTIER_ASSIGN_OR_RETURN(const MemoryAnswer answer,
                            AskForMemory(v1::MEMORY_ACTION_GET_ARENA, -1, deadline));
    KVTIER_ASSIGN_OR_RETURN(const Bytes size, FileSize(answer.fd.get()));
    KVTIER_ASSIGN_OR_RETURN(Mapping mapping,
                            Mapping::Create(answer.fd.get(), size, Mapping::Access::kRead));
    const auto owner = std::make_shared<Mapping>(std::move(mapping));
    return std::shared_ptr<const std::byte>(owner, owner->data());
  });
}

absl::StatusOr<std::shared_ptr<const std::byte>> Session::MapGpuPool(const v1::GpuPool& pool,
                                                                     Time deadline) {
  return MapOnce(pool.device(), [&]() -> absl::StatusOr<std::shared_ptr<const std::byte>> {
    KVTIER_ASSIGN_OR_RETURN(const gpu::Device* device, gpu::Device::Find(pool.device()));
    KVTIER_ASSIGN_OR_RETURN(const MemoryAnswer answer, AskForMemory(v1::MEMORY_ACTION_GET_GPU_POOL,
                                                                    -1, deadline, pool.device()));
    const gpu::SharedChunk chunk{answer.fd.get(), Bytes(pool.size_bytes())};
    KVTIER_ASSIGN_OR_RETURN(const gpu::Memory memory,
                            gpu::MapChunks(*device, {&chunk, 1}, gpu::cuda::kAccessRead));
    return std::shared_ptr<const std::byte>(memory.owner, gpu::PointerTo(memory.address));
  });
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

bool Session::Release(uint64_t lease, Time deadline) const {
  v1::ReleaseRequest request;
  request.set_lease(lease);
  v1::ReleaseReply reply;
  return Call("/kvtier.v1.Cache/Release", request, reply, deadline).ok() && reply.held();
}

bool Session::CancelTransfer(uint64_t transfer_id) const {
  while (!closer_->cancelled()) {
    if (TryCancelTransfer(transfer_id, Clock::now() + kCancelTime, closer_)) return true;
  }
  return false;
}

bool Session::TryCancelTransfer(uint64_t transfer_id, Time deadline,
                                std::shared_ptr<Canceller> closer) const {
  v1::CancelRequest request;
  request.set_worker_token(token());
  request.set_boot_id(attached_.boot_id());
  request.set_transfer_id(transfer_id);
  v1::CancelReply reply;
  const absl::StatusOr<Channel> channel =
      Channel::Connect(SocketPath(runtime_dir_, kCacheSocket), std::move(closer));
  if (channel.ok() && channel->Call("/kvtier.v1.Cache/Cancel", request, reply, deadline).ok())
    return true;
  // A broken connection proves nothing: the daemon may still be there, and copying.
  return WaitReadable(exit_signal_.get(), std::min(deadline, Clock::now() + kCancelRetryTime));
}

LoadResult FromProto(const v1::LoadResult& result) {
  return {result.valid_length(), kvtier::FromProto(result.shortfall()), absl::OkStatus(),
          kvtier::FromProto(result.timings())};
}

PublishResult FromProto(const v1::PublishResult& result) {
  PublishResult out{.timings = kvtier::FromProto(result.timings()),
                    .dropped_segments = result.dropped_segments()};
  for (int i = 0; i < result.outcomes_size(); ++i)
    out.outcomes.push_back(kvtier::FromProto(result.outcomes(i)));
  return out;
}

}  // namespace kvtier::client
