// One generic stub serves all methods. It has only asynchronous calls, so each call here waits on a
// completion queue of its own.
#include "client/channel.h"

#include <grpcpp/channel.h>
#include <grpcpp/client_context.h>
#include <grpcpp/create_channel_posix.h>
#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/impl/codegen/proto_utils.h>
#include <sys/socket.h>

#include "base/descriptor_socket.h"
#include "base/errors.h"
#include "base/limits.h"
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

using Stub = grpc::TemplatedGenericStub<Proto, Proto>;

// Waits for the one operation that is under way, and says whether it succeeded.
bool Await(grpc::CompletionQueue& queue) {
  void* tag = nullptr;
  bool succeeded = false;
  return queue.Next(&tag, &succeeded) && succeeded;
}

// On the wire every kind of call is a two-way stream, so one implementation serves them all.
class GrpcStream final : public Stream {
 public:
  GrpcStream(Stub stub, const char* method, Time deadline, Canceller* closer, Canceller* canceller)
      : context_(deadline, closer, canceller) {
    // The metadata then goes with the first message, and StartCall has nothing to wait for.
    context_.get()->set_initial_metadata_corked(true);
    stream_ = stub.PrepareCall(context_.get(), method, &queue_);
    stream_->StartCall(this);
  }

  ~GrpcStream() override {
    if (finished_) return;
    context_.get()->TryCancel();
    GrpcStream::Finish().IgnoreError();
  }

  bool Write(const Proto& message) override {
    stream_->Write(message, this);
    return Await(queue_);
  }

  bool WriteLast(const Proto& message) override {
    stream_->WriteLast(message, {}, this);
    return Await(queue_);
  }

  bool Read(Proto& message) override {
    stream_->Read(&message, this);
    return Await(queue_);
  }

  absl::Status Finish() override {
    finished_ = true;
    grpc::Status status;
    stream_->Finish(&status, this);
    Await(queue_);
    return FromGrpc(status);
  }

 private:
  grpc::CompletionQueue queue_;
  CallContext context_;
  std::unique_ptr<grpc::ClientAsyncReaderWriter<Proto, Proto>> stream_;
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
  KVTIER_ASSIGN_OR_RETURN(UniqueFd socket, ConnectToDaemon(socket_path, SOCK_STREAM));
  KeepGrpcRunning();
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(-1);
  arguments.SetMaxSendMessageSize(static_cast<int>(kMaxMessageBytes.count()));
  arguments.SetInt(GRPC_ARG_ENABLE_CHANNELZ, 0);
  Channel channel;
  channel.channel_ = grpc::CreateCustomInsecureChannelFromFd("kvtier", socket.Release(), arguments);
  channel.closer_ = std::move(closer);
  return channel;
}

absl::Status Channel::Call(const char* method, const Proto& request, Proto& reply,
                           Time deadline) const {
  grpc::CompletionQueue queue;
  CallContext context(deadline, closer_.get(), nullptr);
  const auto call = Stub(channel_).PrepareUnaryCall(context.get(), method, request, &queue);
  call->StartCall();
  grpc::Status status;
  call->Finish(&reply, &status, &status);
  Await(queue);
  return FromGrpc(status);
}

std::unique_ptr<Stream> Channel::Open(const char* method, Time deadline,
                                      Canceller* canceller) const {
  return std::make_unique<GrpcStream>(Stub(channel_), method, deadline, closer_.get(), canceller);
}

Time DeadlineAfter(Duration timeout) {
  constexpr std::chrono::hours kForever{24 * 365};
  return timeout > kForever ? Time::max() : Clock::now() + timeout;
}

}  // namespace kvtier::client
