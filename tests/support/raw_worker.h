#pragma once

#include <memory>
#include <string>

#include "base/posix.h"
#include "client/channel.h"
#include "kvtier/keys.h"
#include "kvtier/v1/cache.pb.h"
#include "kvtier/v1/memory.pb.h"

namespace kvtier {

// Speaks the protocol directly, so that tests can send what the client library never would. It has
// TestWorker's namespace open, for `tenant`.
class RawWorker {
 public:
  explicit RawWorker(const std::string& runtime_dir, const std::string& tenant = "");

  // Sets the worker token, unless the request has one.
  template <typename Request>
  absl::Status Call(const std::string& method, Request request, client::Proto& reply) const {
    if (request.worker_token().empty()) request.set_worker_token(attached.worker_token());
    return Exchange(method, request, reply);
  }
  // Sends one message and leaves the last answer in `reply`, whatever kind of call it is.
  absl::Status Exchange(const std::string& method, const client::Proto& request,
                        client::Proto& reply) const;
  std::unique_ptr<client::Stream> Open(const std::string& method,
                                       Time deadline = Time::max()) const;

  absl::StatusOr<UniqueFd> AskForMemory(v1::MemoryAction action, int fd,
                                        v1::MemoryReply& reply) const;
  absl::StatusOr<uint64_t> Register(int fd, const v1::Layout& layout = {}) const;
  v1::Chain ChainOf(KeySpan keys) const;
  void Detach() { attachment_.reset(); }

  v1::AttachReply attached;
  std::string namespace_id;

 private:
  std::string runtime_dir_;
  client::Channel channel_;
  std::unique_ptr<client::Stream> attachment_;
};

}  // namespace kvtier
