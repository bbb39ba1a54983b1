// This makes the calls that gRPC's generated stubs make, once for all methods.
#include "client/channel.h"

#include <grpcpp/channel.h>
#include <grpcpp/client_context.h>
#include <grpcpp/create_channel_posix.h>
#include <grpcpp/impl/codegen/client_unary_call.h>
#include <grpcpp/impl/codegen/proto_utils.h>
#include <grpcpp/support/sync_stream.h>
#include <sys/socket.h>

#include "base/descriptor_socket.h"
#include "base/errors.h"
#include "base/limits.h"
#include "base/runtime_dir.h"
#include "proto/grpc_glue.h"

namespace kvtier::client {

// A gRPC context that the cancellers know of for as long as it lives.
class CallContext {
 public:
  CallContext(Time deadline, Canceller* first, Canceller* second) : cancellers_{first, second} {
    if (deadline != Time::max())
      context_.set_deadline(std::chrono::system_clock::now() + (deadline - Clock::now()));
    for (Canceller* canceller : cancellers_) {
      if (canceller == nullptr) continue;
      const Lock lock(canceller->mutex_);
      canceller->calls_.insert(&context_);
      if (canceller->cancelled_) context_.TryCancel();
    }
  }

  ~CallContext() {
    for (Canceller* canceller : cancellers_) {
      if (canceller == nullptr) continue;
      const Lock lock(canceller->mutex_);
      canceller->calls_.erase(&context_);
    }
  }

  grpc::ClientContext* get() { return &context_; }

 private:
  std::array<Canceller*, 2> cancellers_;
  grpc::ClientContext context_;
};

namespace {

using grpc::internal::RpcMethod;

// On the wire every kind of call is a two-way stream, so one implementation serves them all.
class GrpcStream final : public Stream {
 public:
  GrpcStream(grpc::Channel& channel, const char* method, Time deadline, Canceller* closer,
             Canceller* canceller)
      : context_(deadline, closer, canceller) {
    context_.get()->set_initial_metadata_corked(true);  // Sent along with the first message.
    stream_.reset(grpc::internal::ClientReaderWriterFactory<Proto, Proto>::Create(
        &channel, RpcMethod(method, RpcMethod::BIDI_STREAMING), context_.get()));
  }

  ~GrpcStream() override {
    if (finished_) return;
    context_.get()->TryCancel();
    stream_->Finish();
  }

  bool Write(const Proto& message) override { return stream_->Write(message); }
  bool WriteLast(const Proto& message) override {
    return stream_->Write(message, grpc::WriteOptions().set_last_message());
  }
  bool Read(Proto& message) override { return stream_->Read(&message); }

  absl::Status Finish() override {
    finished_ = true;
    return FromGrpc(stream_->Finish());
  }

 private:
  CallContext context_;
  std::unique_ptr<grpc::ClientReaderWriter<Proto, Proto>> stream_;
  bool finished_ = false;
};

}  // namespace

void Canceller::Cancel() {
  const Lock lock(mutex_);
  cancelled_ = true;
  for (grpc::ClientContext* call : calls_) call->TryCancel();
}

bool Canceller::cancelled() const {
  const Lock lock(mutex_);
  return cancelled_;
}

absl::StatusOr<Channel> Channel::Connect(const std::string& socket_path,
                                         std::shared_ptr<Canceller> closer) {
  absl::StatusOr<UniqueFd> socket = ConnectToDaemon(socket_path, SOCK_STREAM);
  if (!socket.ok()) return WithAdvice(socket.status(), socket_path);
  KeepGrpcRunning();
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(-1);
  arguments.SetMaxSendMessageSize(static_cast<int>(kMaxMessageBytes.count()));
  arguments.SetInt(GRPC_ARG_ENABLE_CHANNELZ, 0);
  Channel channel;
  channel.channel_ =
      grpc::CreateCustomInsecureChannelFromFd("kvtier", socket->Release(), arguments);
  channel.closer_ = std::move(closer);
  return channel;
}

absl::Status Channel::Call(const char* method, const Proto& request, Proto& reply,
                           Time deadline) const {
  CallContext context(deadline, closer_.get(), nullptr);
  return FromGrpc(grpc::internal::BlockingUnaryCall(
      channel_.get(), RpcMethod(method, RpcMethod::NORMAL_RPC), context.get(), request, &reply));
}

std::unique_ptr<Stream> Channel::Open(const char* method, Time deadline,
                                      Canceller* canceller) const {
  return std::make_unique<GrpcStream>(*channel_, method, deadline, closer_.get(), canceller);
}

Time DeadlineAfter(Duration timeout) {
  constexpr std::chrono::hours kForever{24 * 365};
  return timeout > kForever ? Time::max() : Clock::now() + timeout;
}

}  // namespace kvtier::client
