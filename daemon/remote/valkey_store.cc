// Objects in Valkey or Redis. Those servers slow down on large values, so an object is split over
// the keys NAME, NAME.1, NAME.2 and so on, which are set in one transaction. The first value begins
// with the number of keys.
#include "base/binary.h"
#include "base/errors.h"
#include "base/limits.h"
#include "daemon/remote/idle_pool.h"
#include "daemon/remote/valkey_connection.h"

namespace kvtier::daemon {
namespace {

// With the server's own header, a value of this size just fits an allocation of 1 MiB.
constexpr size_t kValueBytes = MiB(1).count() - 64;
using PartCount = uint32_t;
constexpr PartCount kMostParts = kMaxSegmentBytes.count() / kValueBytes + 2;

// Zero if `start` is not the start of an object.
PartCount PartsOfObject(std::string_view start) {
  PartCount parts = 0;
  return ConsumeBinary(start, parts) && parts <= kMostParts ? parts : 0;
}

struct PartCountSink final : ObjectSink {
  std::span<char> Room() override { return std::span(bytes).subspan(filled); }
  absl::Status Filled(size_t count) override {
    filled += count;
    return absl::OkStatus();
  }

  std::array<char, sizeof(PartCount)> bytes{};
  size_t filled = 0;
};

class ValkeyStore final : public ObjectStore {
 public:
  ValkeyStore(RemoteAddress address, Limits limits)
      : address_(std::move(address)), limits_(std::move(limits)) {}

  absl::Status Get(const std::string& name, ObjectSink& sink) override {
    bool found = false;
    const auto talk = [&](ValkeyConnection& server) -> absl::Status {
      server.Queue({"GET", Key(name)});
      KVTIER_ASSIGN_OR_RETURN(const std::optional<size_t> size, server.BeginValue());
      found = size.has_value();
      return size ? ReadParts(server, name, *size, sink) : absl::OkStatus();
    };
    KVTIER_RETURN_IF_ERROR(Call(false, talk));
    return found ? absl::OkStatus() : absl::NotFoundError("there is no such object");
  }

  absl::Status Put(const std::string& name, std::span<const std::string_view> pieces,
                   absl::FunctionRef<bool()> is_intact) override {
    size_t size = sizeof(PartCount);
    for (const std::string_view piece : pieces) size += piece.size();
    const auto parts = static_cast<PartCount>((size + kValueBytes - 1) / kValueBytes);
    std::string start;
    AppendBinary(start, parts);
    return Call(true, [&](ValkeyConnection& server) -> absl::Status {
      server.Queue({"MULTI"});
      std::string_view rest = start;
      for (PartCount part = 0; part < parts; ++part) {
        std::vector<std::string_view> value;
        for (size_t room = kValueBytes; room > 0 && !(rest.empty() && pieces.empty());) {
          if (rest.empty()) rest = std::exchange(pieces, pieces.subspan(1)).front();
          room -= value.emplace_back(rest.substr(0, room)).size();
          rest.remove_prefix(value.back().size());
        }
        KVTIER_RETURN_IF_ERROR(server.SendWithValue({"SETEX", Key(name, part), expiry_}, value));
      }
      if (!is_intact())
        return SourceHasChanged();  // Closing the connection discards the transaction.
      server.Queue({"EXEC"});
      return ReadReplies(server, parts + 2);
    });
  }

  absl::StatusOr<std::vector<bool>> Has(std::span<const std::string> names) override {
    std::vector<bool> whole;
    const auto talk = [&](ValkeyConnection& server) -> absl::Status {
      const std::string last_byte = std::to_string(sizeof(PartCount) - 1);
      for (const std::string& name : names) server.Queue({"GETRANGE", Key(name), "0", last_byte});
      std::vector<PartCount> parts;
      while (parts.size() < names.size()) {
        KVTIER_ASSIGN_OR_RETURN(const ValkeyConnection::Reply start, server.Read());
        if (const absl::Status refused = ErrorIn(*start); !absl::IsDataLoss(refused))
          KVTIER_RETURN_IF_ERROR(refused);
        parts.push_back(PartsOfObject(StringIn(*start)));
      }
      for (size_t i = 0; i < names.size(); ++i) {
        for (PartCount part = 0; part < parts[i]; ++part)
          server.Queue({"EXPIRE", Key(names[i], part), expiry_});
      }
      for (const PartCount count : parts) {
        whole.push_back(count > 0);
        for (PartCount part = 0; part < count; ++part) {
          KVTIER_ASSIGN_OR_RETURN(const ValkeyConnection::Reply renewed, server.Read());
          if (renewed->type == REDIS_REPLY_INTEGER && renewed->integer == 0) whole.back() = false;
        }
      }
      return absl::OkStatus();
    };
    KVTIER_RETURN_IF_ERROR(Call(false, talk));
    return whole;
  }

  // The other parts expire, or the next upload replaces them.
  absl::Status Delete(const std::string& name) override { return Change({"UNLINK", Key(name)}); }

  absl::Status DeleteAll(const std::string& prefix, absl::FunctionRef<bool()> give_up) override {
    std::string cursor = "0";
    do {
      if (give_up()) return absl::CancelledError("the call was cancelled");
      const auto talk = [&](ValkeyConnection& server) -> absl::Status {
        KVTIER_ASSIGN_OR_RETURN(
            const ValkeyConnection::Reply page,
            server.Ask({"SCAN", cursor, "MATCH", Key(prefix) + "*", "COUNT", "1000"}));
        if (page->elements != 2) return absl::UnavailableError("its reply to SCAN is malformed");
        cursor = StringIn(*page->element[0]);
        const std::span keys(page->element[1]->element, page->element[1]->elements);
        for (const redisReply* key : keys) server.Queue({"UNLINK", StringIn(*key)});
        return ReadReplies(server, keys.size());
      };
      KVTIER_RETURN_IF_ERROR(Call(true, talk));
    } while (cursor != "0");
    return absl::OkStatus();
  }

  absl::StatusOr<Records> ReadRecords(const std::string& collection) override {
    Records records;
    const auto talk = [&](ValkeyConnection& server) -> absl::Status {
      KVTIER_ASSIGN_OR_RETURN(const ValkeyConnection::Reply all,
                              server.Ask({"HGETALL", Key(collection)}));
      for (size_t i = 0; i + 1 < all->elements; i += 2)
        records.emplace(StringIn(*all->element[i]), StringIn(*all->element[i + 1]));
      return absl::OkStatus();
    };
    KVTIER_RETURN_IF_ERROR(Call(false, talk));
    return records;
  }

  absl::Status PutRecord(const std::string& collection, const std::string& id,
                         std::string_view record) override {
    return Change({"HSET", Key(collection), id, record});
  }

  absl::Status DeleteRecord(const std::string& collection, const std::string& id) override {
    return Change({"HDEL", Key(collection), id});
  }

 private:
  std::string Key(const std::string& name, PartCount part = 0) const {
    return address_.prefix + name + (part == 0 ? "" : "." + std::to_string(part));
  }

  absl::Status Call(bool is_write, absl::FunctionRef<absl::Status(ValkeyConnection&)> talk) {
    std::unique_ptr<ValkeyConnection> server = idle_.Take();
    while (server != nullptr && server->IsClosed()) server = idle_.Take();
    if (server == nullptr) {
      KVTIER_ASSIGN_OR_RETURN(server, ValkeyConnection::Open(address_, password_, limits_));
    }
    server->BeginCall(is_write);
    absl::Status status = talk(*server);
    if (status.ok()) idle_.Give(std::move(server));
    if (absl::IsDeadlineExceeded(status)) idle_.Clear();
    return status;
  }

  absl::Status Change(ValkeyConnection::Words words) {
    return Call(true, [&](ValkeyConnection& server) { return server.Ask(words).status(); });
  }

  static absl::Status ReadReplies(ValkeyConnection& server, size_t count) {
    for (; count > 0; --count) {
      KVTIER_ASSIGN_OR_RETURN(const ValkeyConnection::Reply reply, server.Read());
      KVTIER_RETURN_IF_ERROR(ErrorIn(*reply));
    }
    return absl::OkStatus();
  }

  // The first value, of `size` bytes, has been begun. Each later one is asked for a step ahead,
  // which hides the round trip and still has the server buffer little.
  absl::Status ReadParts(ValkeyConnection& server, const std::string& name, size_t size,
                         ObjectSink& sink) const {
    PartCountSink start;
    KVTIER_RETURN_IF_ERROR(server.ReadValue(std::min(size, start.bytes.size()), start));
    const PartCount parts = PartsOfObject({start.bytes.data(), start.filled});
    if (parts == 0) return absl::DataLossError("the object is not kvtier's");
    size -= start.filled;
    for (PartCount next = 1;; ++next) {
      if (next < parts) server.Queue({"GET", Key(name, next)});
      KVTIER_RETURN_IF_ERROR(server.ReadValue(size, sink));
      KVTIER_RETURN_IF_ERROR(server.EndValue());
      if (next == parts) return absl::OkStatus();
      KVTIER_ASSIGN_OR_RETURN(const std::optional<size_t> found, server.BeginValue());
      if (!found) return absl::DataLossError("a part of the object is gone");
      size = *found;
    }
  }

  const RemoteAddress address_;
  const Limits limits_;
  const std::string expiry_ = std::to_string(address_.expiry.count());
  const std::string password_ = FirstInEnvironment({"VALKEYCLI_AUTH", "REDISCLI_AUTH"});
  IdlePool<ValkeyConnection> idle_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<ObjectStore>> OpenValkey(const RemoteAddress& address,
                                                        const ObjectStore::Limits& limits) {
  KVTIER_RETURN_IF_ERROR(CheckReadable("cacert", address.ca_file));
  KVTIER_RETURN_IF_ERROR(CheckReadable("cert", address.certificate_file));
  KVTIER_RETURN_IF_ERROR(CheckReadable("key", address.key_file));
  return std::make_unique<ValkeyStore>(address, limits);
}

}  // namespace kvtier::daemon
