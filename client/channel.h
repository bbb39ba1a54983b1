// The client's only contact with gRPC. Callers see messages, statuses and deadlines.
#pragma once

#include <memory>
#include <string>

#include "absl/container/flat_hash_set.h"
#include "absl/status/statusor.h"
#include "base/mutex.h"

namespace grpc {
class Channel;
class ClientContext;
}  // namespace grpc

namespace google::protobuf {
class MessageLite;
}  // namespace google::protobuf

namespace kvtier::client {

using Proto = google::protobuf::MessageLite;

// Lets one thread cancel the calls of others, including calls that start later.
class Canceller {
 public:
  void Cancel();
  bool cancelled() const;

 private:
  friend class CallContext;

  mutable Mutex mutex_;
  bool cancelled_ ABSL_GUARDED_BY(mutex_) = false;
  absl::flat_hash_set<grpc::ClientContext*> calls_ ABSL_GUARDED_BY(mutex_);
};

// A call of any kind but unary, for one thread at a time. Destroying it before Finish cancels it.
class Stream {
 public:
  virtual ~Stream() = default;

  // Each returns false once the call is over; Finish then says why.
  virtual bool Write(const Proto& message) = 0;
  // Also tells the daemon that no more will come.
  virtual bool WriteLast(const Proto& message) = 0;
  virtual bool Read(Proto& message) = 0;
  // Call it once the last message has been read, or Read has returned false.
  virtual absl::Status Finish() = 0;
};

// One connection to one run of the daemon. It never reconnects, so an answer on it cannot come from
// a later run. Methods are named like "/kvtier.v1.Cache/Probe".
class Channel {
 public:
  // Fails at once if nobody listens. `closer` cancels all of the channel's calls.
  static absl::StatusOr<Channel> Connect(
      const std::string& socket_path,
      std::shared_ptr<Canceller> closer = std::make_shared<Canceller>());

  absl::Status Call(const char* method, const Proto& request, Proto& reply, Time deadline) const;
  std::unique_ptr<Stream> Open(const char* method, Time deadline,
                               Canceller* canceller = nullptr) const;

 private:
  std::shared_ptr<grpc::Channel> channel_;
  std::shared_ptr<Canceller> closer_;
};

// `timeout` from now, where Duration::max() means never.
Time DeadlineAfter(Duration timeout);

}  // namespace kvtier::client
