#include "tests/support/raw_worker.h"

#include <sys/socket.h>

#include <set>

#include "base/descriptor_socket.h"
#include "base/runtime_dir.h"
#include "proto/convert.h"
#include "tests/support/checks.h"
#include "tests/support/test_worker.h"

namespace kvtier {

RawWorker::RawWorker(const std::string& runtime_dir, const std::string& tenant)
    : runtime_dir_(runtime_dir),
      channel_(Must(client::Channel::Connect(SocketPath(runtime_dir, kCacheSocket)))),
      attachment_(Open("Attach")) {
  REQUIRE(attachment_->Write(v1::AttachRequest()));
  REQUIRE(attachment_->Read(attached));
  v1::OpenNamespaceRequest request;
  ToProto(TestWorker::Spec(tenant), request);
  v1::OpenNamespaceReply reply;
  Must(Call("OpenNamespace", request, reply));
  namespace_id = reply.namespace_id();
}

std::unique_ptr<client::Stream> RawWorker::Open(const std::string& method, Time deadline) const {
  // gRPC keeps a pointer to the name.
  static std::set<std::string> names;
  return channel_.Open(
      names.insert(method.starts_with('/') ? method : "/kvtier.v1.Cache/" + method).first->c_str(),
      deadline);
}

absl::Status RawWorker::Exchange(const std::string& method, const client::Proto& request,
                                 client::Proto& reply) const {
  const auto stream = Open(method);
  stream->WriteLast(request);
  while (stream->Read(reply)) {
  }
  return stream->Finish();
}

absl::StatusOr<UniqueFd> RawWorker::AskForMemory(v1::MemoryAction action, int fd,
                                                 v1::MemoryReply& reply) const {
  v1::MemoryRequest request;
  request.set_worker_token(attached.worker_token());
  request.set_action(action);
  const UniqueFd socket =
      Must(ConnectToDaemon(SocketPath(runtime_dir_, kMemorySocket), SOCK_SEQPACKET));
  Must(SendPacket(socket.get(), request.SerializeAsString(), fd));
  Packet packet = Must(ReceivePacket(socket.get(), Clock::now() + std::chrono::seconds(30)));
  REQUIRE(reply.ParseFromString(packet.bytes));
  if (reply.code() != 0) return absl::Status(static_cast<Code>(reply.code()), reply.message());
  return std::move(packet.fd);
}

absl::StatusOr<uint64_t> RawWorker::Register(int fd, const v1::Layout& layout) const {
  v1::MemoryReply given;
  KVTIER_RETURN_IF_ERROR(AskForMemory(v1::MEMORY_ACTION_GIVE_BUFFER, fd, given).status());
  v1::RegisterRequest request;
  request.add_buffers()->set_memfd(given.descriptor_id());
  *request.mutable_layout() = layout;
  v1::RegisterReply reply;
  KVTIER_RETURN_IF_ERROR(Call("Register", request, reply));
  return reply.region();
}

v1::Chain RawWorker::ChainOf(KeySpan keys) const {
  v1::Chain chain;
  chain.set_namespace_id(namespace_id);
  chain.set_keys(std::string(keys.packed));
  chain.set_key_bytes(keys.key_bytes);
  return chain;
}

}  // namespace kvtier
