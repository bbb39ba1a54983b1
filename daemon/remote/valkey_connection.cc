#include "daemon/remote/valkey_connection.h"

#include <poll.h>

#include <charconv>

#include "base/errors.h"
#include "base/posix.h"
#include "base/text.h"

namespace kvtier::daemon {
namespace {

constexpr std::string_view kLineEnd = "\r\n";

int IsStopping(void* stop, curl_off_t /*to_get*/, curl_off_t /*got*/, curl_off_t /*to_send*/,
               curl_off_t /*sent*/) {
  return static_cast<const std::stop_token*>(stop)->stop_requested() ? 1 : 0;
}

absl::Status NotValkey() {
  return absl::UnavailableError("its answer is not Valkey's or Redis's; check the port");
}

// Only the first word is shown, since the rest may repeat a command's key or password.
absl::Status Refusal(std::string_view text) {
  constexpr std::array<std::pair<std::string_view, std::string_view>, 8> kHints = {{
      {"NOAUTH", "it needs a password; set VALKEYCLI_AUTH"},
      {"WRONGPASS", "the user or the password in VALKEYCLI_AUTH is wrong"},
      {"NOPERM", "the user may not use this command or this prefix"},
      {"OOM", "it is full; set its maxmemory-policy to volatile-lru"},
      {"MOVED", "it is part of a cluster, which kvtier does not support"},
      {"READONLY", "it is a replica; name the primary"},
      {"LOADING", "it is still loading its data"},
      {"DENIED", "it is in protected mode; give it a password"},
  }};
  const std::string_view word = text.substr(0, std::min<size_t>(text.find(' '), 16));
  if (word == "WRONGTYPE") return absl::DataLossError("a key holds something that is not kvtier's");
  for (const auto& [known, hint] : kHints) {
    if (word == known) return Error(Code::kFailedPrecondition, "{}: {}", word, hint);
  }
  return Error(Code::kFailedPrecondition, "it refused a command with {}", Quoted(word));
}

std::string FormatCommand(const std::vector<std::string_view>& words) {
  std::vector<const char*> starts;
  std::vector<size_t> sizes;
  for (const std::string_view word : words) {
    starts.push_back(word.data());
    sizes.push_back(word.size());
  }
  char* text = nullptr;
  const auto size =
      redisFormatCommandArgv(&text, static_cast<int>(words.size()), starts.data(), sizes.data());
  KVTIER_INVARIANT(size > 0);
  const std::unique_ptr<char, decltype(&redisFreeCommand)> owner(text, redisFreeCommand);
  return {text, static_cast<size_t>(size)};
}

}  // namespace

absl::Status ErrorIn(const redisReply& reply) {
  if (reply.type == REDIS_REPLY_ERROR) return Refusal({reply.str, reply.len});
  for (const redisReply* element : std::span(reply.element, reply.elements)) {
    if (element->type == REDIS_REPLY_ERROR) return Refusal({element->str, element->len});
  }
  return absl::OkStatus();
}

ValkeyConnection::ValkeyConnection(const RemoteAddress& address, const ObjectStore::Limits& limits)
    : limits_(limits),
      curl_((address.tls ? "https://" : "http://") + address.place, address.ca_file) {
  curl_.Set(CURLOPT_CONNECT_ONLY, 1);
  curl_.Set(CURLOPT_SSL_ENABLE_ALPN, 0L);
  curl_.Set(CURLOPT_CONNECTTIMEOUT_MS, limits.silence / std::chrono::milliseconds(1));
  curl_.Set(CURLOPT_NOPROGRESS, 0L);
  curl_.Set(CURLOPT_XFERINFOFUNCTION, &IsStopping);
  curl_.Set(CURLOPT_XFERINFODATA, &limits_.stop);
  if (!address.certificate_file.empty()) curl_.Set(CURLOPT_SSLCERT, address.certificate_file);
  if (!address.key_file.empty()) curl_.Set(CURLOPT_SSLKEY, address.key_file);
}

absl::StatusOr<std::unique_ptr<ValkeyConnection>> ValkeyConnection::Open(
    const RemoteAddress& address, const std::string& password, const ObjectStore::Limits& limits) {
  std::unique_ptr<ValkeyConnection> connection(new ValkeyConnection(address, limits));
  KVTIER_RETURN_IF_ERROR(connection->Connect());
  if (!address.user.empty() || !password.empty()) {
    const absl::StatusOr<Reply> reply = address.user.empty()
                                            ? connection->Ask({"AUTH", password})
                                            : connection->Ask({"AUTH", address.user, password});
    KVTIER_RETURN_IF_ERROR(Within("logging in", reply.status()));
  }
  if (address.database != 0) {
    const std::string number = std::to_string(address.database);
    KVTIER_RETURN_IF_ERROR(
        Within("selecting database " + number, connection->Ask({"SELECT", number}).status()));
  }
  return connection;
}

absl::Status ValkeyConnection::Connect() {
  KVTIER_RETURN_IF_ERROR(timer_.Check());
  KVTIER_RETURN_IF_ERROR(curl_.Explain(curl_easy_perform(curl_.get())));
  timer_.NoteProgress();
  return curl_.Explain(curl_easy_getinfo(curl_.get(), CURLINFO_ACTIVESOCKET, &socket_));
}

bool ValkeyConnection::IsClosed() const { return WaitReadable(socket_, Clock::now()); }

absl::Status ValkeyConnection::Await(int16_t events) {
  pollfd wanted{socket_, events, 0};
  while (poll(&wanted, 1, CallTimer::kPollMilliseconds) <= 0)
    KVTIER_RETURN_IF_ERROR(timer_.Check());
  timer_.NoteProgress();
  return timer_.Check();
}

absl::Status ValkeyConnection::Send(std::string_view bytes) {
  while (!bytes.empty()) {
    size_t sent = 0;
    const CURLcode code = curl_easy_send(curl_.get(), bytes.data(), bytes.size(), &sent);
    KVTIER_RETURN_IF_ERROR(code == CURLE_AGAIN ? Await(POLLOUT) : curl_.Explain(code));
    bytes.remove_prefix(sent);
  }
  return absl::OkStatus();
}

absl::StatusOr<size_t> ValkeyConnection::Receive(std::span<char> room) {
  KVTIER_RETURN_IF_ERROR(Flush());
  timer_.NoteProgress();  // What the caller did in between is not the server's silence.
  while (true) {
    size_t count = 0;
    const CURLcode code = curl_easy_recv(curl_.get(), room.data(), room.size(), &count);
    KVTIER_RETURN_IF_ERROR(code == CURLE_AGAIN ? Await(POLLIN) : curl_.Explain(code));
    if (count > 0) return count;
    if (code == CURLE_OK) return absl::UnavailableError("it closed the connection");
  }
}

absl::Status ValkeyConnection::FillBuffer() {
  if (!unread_.empty()) return absl::OkStatus();
  KVTIER_ASSIGN_OR_RETURN(const size_t count, Receive(buffer_));
  unread_ = {buffer_.data(), count};
  return absl::OkStatus();
}

absl::StatusOr<std::string> ValkeyConnection::ReadLine() {
  std::string line;
  while (!line.ends_with(kLineEnd)) {
    if (line.size() > buffer_.size()) return NotValkey();
    KVTIER_RETURN_IF_ERROR(FillBuffer());
    line += unread_.front();
    unread_.remove_prefix(1);
  }
  line.resize(line.size() - kLineEnd.size());
  return line;
}

void ValkeyConnection::Queue(Words words) { unsent_ += FormatCommand(words); }

absl::Status ValkeyConnection::SendWithValue(Words words, std::span<const std::string_view> value) {
  constexpr std::string_view kEmptyWord = "$0\r\n\r\n";
  std::vector<std::string_view> all = words;
  all.emplace_back("");
  unsent_ += FormatCommand(all);
  size_t size = 0;
  for (const std::string_view piece : value) size += piece.size();
  unsent_.resize(unsent_.size() - kEmptyWord.size());
  unsent_ += fmt::format("${}{}", size, kLineEnd);
  for (const std::string_view piece : value) {
    if (piece.size() < buffer_.size()) {
      unsent_ += piece;
    } else {
      KVTIER_RETURN_IF_ERROR(Flush());
      KVTIER_RETURN_IF_ERROR(Send(piece));
    }
  }
  unsent_ += kLineEnd;
  return absl::OkStatus();
}

absl::StatusOr<ValkeyConnection::Reply> ValkeyConnection::Read() {
  for (Bytes fed; fed <= kLargestStoreAnswer; fed += Bytes(std::exchange(unread_, {}).size())) {
    void* reply = nullptr;
    if (redisReaderGetReply(reader_.get(), &reply) != REDIS_OK) break;
    if (reply != nullptr) return Reply(static_cast<redisReply*>(reply), freeReplyObject);
    KVTIER_RETURN_IF_ERROR(FillBuffer());
    if (redisReaderFeed(reader_.get(), unread_.data(), unread_.size()) != REDIS_OK) break;
  }
  return NotValkey();
}

absl::StatusOr<ValkeyConnection::Reply> ValkeyConnection::Ask(Words words) {
  Queue(words);
  KVTIER_ASSIGN_OR_RETURN(Reply reply, Read());
  KVTIER_RETURN_IF_ERROR(ErrorIn(*reply));
  return reply;
}

absl::StatusOr<std::optional<size_t>> ValkeyConnection::BeginValue() {
  KVTIER_ASSIGN_OR_RETURN(const std::string line, ReadLine());
  if (line.starts_with('-')) return Refusal(std::string_view(line).substr(1));
  if (line == "$-1") return std::nullopt;
  size_t size = 0;
  if (!line.starts_with('$') ||
      std::from_chars(line.data() + 1, line.data() + line.size(), size).ec != std::errc())
    return NotValkey();
  return size;
}

absl::Status ValkeyConnection::ReadValue(size_t count, ObjectSink& sink) {
  while (count > 0) {
    const std::span<char> room = sink.Room().first(std::min(sink.Room().size(), count));
    size_t filled = unread_.copy(room.data(), room.size());
    unread_.remove_prefix(filled);
    if (filled == 0) {
      KVTIER_ASSIGN_OR_RETURN(filled, Receive(room));
    }
    KVTIER_RETURN_IF_ERROR(sink.Filled(filled));
    count -= filled;
  }
  return absl::OkStatus();
}

}  // namespace kvtier::daemon
