// Takes the steps of faults.txt with the C++ client. Each line of standard input is one step as
// JSON, and gets one line of JSON in reply. client/python/tests/scenario_worker.py is its twin.
#include <algorithm>
#include <iostream>
#include <map>
#include <nlohmann/json.hpp>

#include "base/posix.h"
#include "kvtier/client.h"

namespace kvtier {
namespace {

using Json = nlohmann::json;

constexpr uint32_t kBlocks = 4;
constexpr Bytes kBlock = KiB(8);

std::byte PayloadByte(size_t prompt, size_t position, size_t index) {
  return static_cast<std::byte>(1 + (prompt * 64 + index * (position + 1)) % 251);
}

Duration InSeconds(const Json& value) {
  return std::chrono::duration_cast<Duration>(std::chrono::duration<double>(value.get<double>()));
}

Json Reply(const absl::Status& status, Json fields = Json::object()) {
  fields["error"] = absl::StatusCodeToString(status.code());
  fields["message"] = std::string(status.message());
  return fields;
}

Json Reply(const LoadResult& result) {
  return Reply(result.status,
               {{"valid", result.valid_length}, {"shortfall", Name(result.shortfall)}});
}

Json Reply(const PublishResult& result) {
  return Reply(result.status, {{"stored", result.Count(Outcome::kStored)},
                               {"abandoned", result.Count(Outcome::kAbandoned)}});
}

class Worker {
 public:
  Json Take(const Json& step) {
    step_ = step;
    const std::string verb = step.at("verb");
    for (const auto group :
         {&Worker::SetUp, &Worker::LookUp, &Worker::Transfer, &Worker::Inspect}) {
      if (Json reply = (this->*group)(verb); !reply.is_null()) return reply;
    }
    return Reply(absl::UnimplementedError(verb));
  }

 private:
  // Each of these four returns null for a verb that is not its own.
  Json SetUp(const std::string& verb) {
    absl::Status status;
    if (verb == "connect") {
      client_.emplace(ClientOptions{.runtime_dir = step_.at("runtime_dir")});
    } else if (verb == "check") {
      status = client_->CheckDaemon(timeout());
    } else if (verb == "open") {
      const auto opened = client_->Open(
          {.model = "test", .shape = {.tokens_per_segment = Tokens(number("tokens"))}}, timeout());
      spaces_[step_.at("space")] = opened.value_or(nullptr);
      status = opened.status();
    } else if (verb == "register") {
      const UniqueFd unsealed = *CreateMemfd("unsealed", kBlock * kBlocks);
      const auto region = client_->Register(
          {number("sealed") != 0 ? memory_.buffer() : Buffer::Memfd(unsealed.get())},
          {number("blocks"), {{0, {}, kBlock, kBlock}}}, timeout());
      region_ = region.value_or(nullptr);
      status = region.status();
    } else if (verb == "unregister") {
      status = client_->Unregister(region_, timeout());
    } else if (verb == "drop_region") {
      region_ = nullptr;
    } else if (verb == "report") {
      status = client_->Report({.ttft = InSeconds(step_.at("ttft"))}, timeout());
    } else if (verb == "close") {
      client_.reset();
    } else {
      return nullptr;
    }
    return Reply(status);
  }

  Json LookUp(const std::string& verb) {
    const LookupOptions options{.have = number("have"),
                                .request_id = step_.at("request"),
                                .lease_time = InSeconds(step_.at("lease_seconds")),
                                .timeout = timeout()};
    if (verb == "probe") {
      const ProbeResult result = client_->Probe(space(), Keys(), options);
      return Reply(result.status, {{"length", result.hit.length}});
    }
    if (verb == "release") return Reply({}, {{"held", lease().Release()}});
    if (verb == "acquire") {
      lease() = client_->Acquire(space(), Keys(), options);
    } else if (verb == "join") {
      lease() = client_->Join(leases_.contains("main") ? leases_["main"].token()
                                                       : LeaseToken{7, 0, kBlocks});
    } else if (verb == "drop_lease") {
      lease() = {};
    } else {
      return nullptr;
    }
    return Reply(lease().status(),
                 {{"length", lease().length()}, {"ssd", lease().hit().PositionsIn(Tier::kSsd)}});
  }

  Json Transfer(const std::string& verb) {
    const TransferOptions options{.shard = number("shard"), .timeout = timeout()};
    const bool is_inline = step_.at("path") == "inline";
    if (verb == "start_load") {
      load_ = client_->Load(lease(), Placements(), options);
    } else if (verb == "start_publish") {
      publish_ = client_->Publish(space(), Keys(), Placements(), options);
    } else if (verb == "cancel_load") {
      load_.value().Cancel();
    } else if (verb == "abandon_publish") {
      publish_.value().Abandon();
    } else if (verb == "wait_load") {
      return Reply(load_.value().Wait());
    } else if (verb == "wait_publish") {
      return Reply(publish_.value().Wait());
    } else if (verb == "blocks") {
      return Reply({}, {{"free", load_.value().BlocksAreFree(timeout())}});
    } else if (verb == "restore") {
      const std::vector<Target> targets = Segments<Target>();
      return Reply(is_inline ? client_->Read(lease(), targets, options)
                             : client_->Restore(lease(), targets, options));
    } else if (verb == "store") {
      const std::vector<Source> sources = Segments<Source>();
      return Reply(is_inline ? client_->Write(space(), Keys(), sources, options)
                             : client_->Store(space(), Keys(), sources, options));
    } else if (verb == "view") {
      view_ = client_->OpenView(lease(), number("first"), {}, options);
      Json reply = Reply(view_.result());
      reply["segments"] = view_.segments().size();
      return reply;
    } else if (verb == "close_view") {
      return Reply({}, {{"held", view_.Close(timeout())}});
    } else {
      return nullptr;
    }
    return Reply(absl::OkStatus());
  }

  Json Inspect(const std::string& verb) {
    if (verb != "fill" && verb != "wipe" && verb != "memory") return nullptr;
    const uint32_t prompt = number("prompt");
    Json right = Json::array();
    for (uint32_t position = 0; position < kBlocks; ++position) {
      std::vector<std::byte> payload(kBlock.count());
      for (size_t i = 0; i < payload.size(); ++i) payload[i] = PayloadByte(prompt, position, i);
      if (verb == "fill") std::ranges::copy(payload, Block(position).begin());
      if (verb == "wipe") std::ranges::fill(Block(position), std::byte{0});
      right.push_back(std::ranges::equal(Block(position), payload));
    }
    const bool zero =
        std::ranges::count(memory_.bytes(), std::byte{0}) == std::ssize(memory_.bytes());
    return Reply({}, {{"right", right}, {"zero", zero}});
  }

  uint32_t number(const char* name) const { return step_.at(name); }
  Duration timeout() const { return InSeconds(step_.at("timeout")); }
  const Namespace& space() const { return spaces_.at(step_.at("space")); }
  Lease& lease() { return leases_[step_.at("lease")]; }

  KeyChain Keys() const {
    KeyChain keys{.key_bytes = number("key_bytes")};
    for (uint32_t position = 0; position < number("keys"); ++position)
      keys.packed.append(keys.key_bytes, static_cast<char>(number("prompt") * 16 + position));
    return keys;
  }

  std::span<std::byte> Block(uint32_t position) const {
    return memory_.bytes().subspan(position * kBlock.count(), kBlock.count());
  }

  std::vector<Placement> Placements() const {
    const Bytes size(number("size"));
    std::vector<Placement> placements;
    for (uint32_t at = number("first"); at < number("end"); ++at) {
      placements.push_back({at, number("group"), region_,
                            size == kBlock ? Footprint{.blocks = {at + number("shift")}}
                                           : Footprint{.ranges = {{0, kBlock * at, size}}}});
    }
    return placements;
  }

  template <typename Segment>
  std::vector<Segment> Segments() const {
    std::vector<Segment> segments;
    for (uint32_t at = number("first"); at < number("end"); ++at)
      segments.push_back({at, number("group"), Block(at).first(number("size"))});
    return segments;
  }

  Json step_;
  const SharedMemory memory_ = *SharedMemory::Create(kBlock * kBlocks);
  std::optional<Client> client_;
  std::map<std::string, Namespace> spaces_;
  std::map<std::string, Lease> leases_;
  Region region_;
  std::optional<PendingLoad> load_;
  std::optional<PendingPublish> publish_;
  View view_;
};

}  // namespace
}  // namespace kvtier

int main() try {
  kvtier::Worker worker;
  for (std::string line; std::getline(std::cin, line);)
    std::cout << worker.Take(kvtier::Json::parse(line)) << '\n' << std::flush;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
