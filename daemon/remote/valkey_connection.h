#pragma once

#include <hiredis/hiredis.h>

#include "daemon/remote/curl_handle.h"
#include "daemon/remote/object_store.h"

namespace kvtier::daemon {

// One connection to Valkey or Redis. libcurl makes it, because Debian's hiredis has neither TLS nor
// a time limit for finding a host. hiredis formats the commands and parses the replies. Large
// values bypass hiredis, which would copy each of them twice.
//
// Not thread-safe. After an error, it is of no further use.
class ValkeyConnection {
 public:
  using Reply = std::unique_ptr<redisReply, decltype(&freeReplyObject)>;
  using Words = std::initializer_list<std::string_view>;

  // Also logs in, and selects the database.
  static absl::StatusOr<std::unique_ptr<ValkeyConnection>> Open(const RemoteAddress& address,
                                                                const std::string& password,
                                                                const ObjectStore::Limits& limits);

  void BeginCall(bool is_write) { timer_ = CallTimer(limits_, is_write); }
  // Whether the server has closed it while it was idle.
  bool IsClosed() const;

  // Commands are sent together, by the next call that reads.
  void Queue(Words words);
  // The command's last word is the pieces of `value`, which are sent from where they lie.
  absl::Status SendWithValue(Words words, std::span<const std::string_view> value);

  // The next reply, which may be one of the server's errors; see ErrorIn.
  absl::StatusOr<Reply> Read();
  // Sends one command, and fails if its reply is an error.
  absl::StatusOr<Reply> Ask(Words words);
  // Begins to read the reply to a GET. Gives the value's size, or nullopt if there is no value.
  absl::StatusOr<std::optional<size_t>> BeginValue();
  absl::Status ReadValue(size_t count, ObjectSink& sink);
  absl::Status EndValue() { return ReadLine().status(); }

 private:
  ValkeyConnection(const RemoteAddress& address, const ObjectStore::Limits& limits);
  absl::Status Connect();
  absl::Status Await(int16_t events);
  absl::Status Send(std::string_view bytes);
  absl::Status Flush() { return Send(std::exchange(unsent_, {})); }
  absl::StatusOr<size_t> Receive(std::span<char> room);
  absl::Status FillBuffer();
  absl::StatusOr<std::string> ReadLine();

  const ObjectStore::Limits limits_;
  CallTimer timer_{limits_, false};
  CurlHandle curl_;
  curl_socket_t socket_ = CURL_SOCKET_BAD;
  std::string unsent_;
  std::array<char, 4096> buffer_{};
  std::string_view unread_;  // Of `buffer_`.
  const std::unique_ptr<redisReader, decltype(&redisReaderFree)> reader_{redisReaderCreate(),
                                                                         redisReaderFree};
};

// What the server has refused, anywhere in the reply. A key of the wrong type gives kDataLoss.
absl::Status ErrorIn(const redisReply& reply);

// Empty unless the reply is a string.
inline std::string_view StringIn(const redisReply& reply) {
  return reply.type == REDIS_REPLY_STRING ? std::string_view(reply.str, reply.len) : "";
}

}  // namespace kvtier::daemon
