// The shared store's parts that need no server, and two runs with Redis for the sanitizers to
// watch. tests/remote has the tests of whole daemons with real servers.
#include <netinet/in.h>

#include <filesystem>
#include <random>
#include <thread>

#include "daemon/cache/hit_rules.h"
#include "daemon/remote/fetch_plan.h"
#include "daemon/remote/object_format.h"
#include "tests/support/checks.h"
#include "tests/support/raw_worker.h"
#include "tests/support/test_daemon.h"
#include "tests/support/test_worker.h"

namespace kvtier::daemon {
namespace {

uint16_t UnusedLoopbackPort() {
  const UniqueFd listener(socket(AF_INET, SOCK_STREAM, 0));
  sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  socklen_t size = sizeof address;
  REQUIRE(bind(listener.get(), reinterpret_cast<sockaddr*>(&address), size) == 0);
  REQUIRE(getsockname(listener.get(), reinterpret_cast<sockaddr*>(&address), &size) == 0);
  return ntohs(address.sin_port);
}

// Tries every length.
uint32_t LongestByTrial(const Shape& shape, const Survey& survey, uint32_t have,
                        const std::vector<bool>& there) {
  const size_t slots = survey.slots.size();
  for (uint32_t length = there.size() / slots; length > have; --length) {
    bool complete = true;
    for (size_t slot = 0; slot < slots; ++slot) {
      for (uint32_t position = FirstNeeded(shape.groups[survey.slots[slot].group], have, length);
           position < length; ++position)
        complete = complete && there[position * slots + slot];
    }
    if (complete) return length;
  }
  return have;
}

struct TwoNodesAndRedis {
  TwoNodesAndRedis() {
    // Debian's redis-tools has the server under another name.
    std::filesystem::create_symlink("/usr/bin/redis-check-rdb", one.dir / "redis-server");
    StartRedis();
    for (EmbeddedDaemon* node : {&one, &other}) {
      node->config.remote.address = Must(RemoteAddress::Parse("redis://127.0.0.1:" + port));
      node->config.remote.wait = std::chrono::seconds(20);
      node->config.policy.prefill_per_token = std::chrono::seconds(1);
      node->config.keep_notes = true;
      node->Restart();
    }
    AwaitStore(/*in_use=*/true);
  }

  void StartRedis() {
    server = StartProgram(
        {one.dir / "redis-server", "--bind", "127.0.0.1", "--port", port, "--save", ""});
  }

  void AwaitStore(bool in_use) const {
    for (const EmbeddedDaemon* node : {&one, &other})
      REQUIRE(
          Eventually([&] { return node->Status().remote().bypass_reason().empty() == in_use; }));
  }

  const std::string port = std::to_string(UnusedLoopbackPort());
  std::optional<bench::Process> server;
  EmbeddedDaemon one{MiB(32), MiB(64)};
  EmbeddedDaemon other{MiB(32), MiB(64)};
};

}  // namespace

TEST_CASE("a shared store's address is read as people write it") {
  for (const char* text : {"s3://bucket/a/b", " S3://bucket//a/b/ "}) {
    const RemoteAddress s3 = Must(RemoteAddress::Parse(text));
    CHECK(std::tie(s3.place, s3.prefix) == std::tuple("bucket", "a/b/"));
  }
  CHECK(Must(RemoteAddress::Parse("s3://bucket")).prefix.empty());
  const RemoteAddress plain = Must(RemoteAddress::Parse("redis://cache.example/"));
  CHECK(std::tie(plain.place, plain.prefix, plain.tls) ==
        std::tuple("cache.example:6379", "kvtier/", false));
  const RemoteAddress full =
      Must(RemoteAddress::Parse("valkeys://[::1]:7000/2?user=u&prefix=p&expiry_seconds=60"));
  CHECK(std::tie(full.place, full.prefix, full.tls, full.database, full.user, full.text) ==
        std::tuple("[::1]:7000", "p/", true, 2U, "u", "valkeys://[::1]:7000/2"));
  CHECK(full.expiry == std::chrono::minutes(1));

  for (const auto& [text, cause] : {std::pair{"bucket/prefix", "s3://BUCKET/PREFIX"},
                                    {"https://host/bucket", "not a kind of store"},
                                    {"s3://host:9000/bucket", "AWS_ENDPOINT_URL"},
                                    {"s3://bucket/a*", "letters, digits"},
                                    {"valkey://host/name", "?prefix=NAME"},
                                    {"valkey://host:99999", "not an address"},
                                    {"valkey://host?cacert=ca.pem", "valkeys://"},
                                    {"valkey://host?expiry_seconds=0", "expiry_seconds"}}) {
    CAPTURE(text);
    CHECK_THAT(RemoteAddress::Parse(text).status().ToString(), Catch::Contains(cause));
  }
}

TEST_CASE("an object's name, header and checksum cover its namespace, generation, key and slot") {
  const NamespaceRecord space{.generation = 1, .model = "m", .tenant = "t"};
  NamespaceRecord other_space = space;
  other_space.digest[0] = 1;
  NamespaceRecord cleared = space;
  cleared.generation += kOneClear;
  const std::array<std::byte, 8> bytes{};
  const ExtentList extents = {{Bytes(0), Bytes(8)}};
  const ObjectId id(space, "key", 0);
  const uint64_t checksum = id.Checksum("note", Bytes(8), bytes.data(), extents);
  const std::string header = id.Encode({Bytes(8), 4, checksum});
  REQUIRE(header.size() == ObjectHeader::kEncodedBytes);
  CHECK(Must(id.Decode(header)).checksum == checksum);
  CHECK(id.Checksum("nose", Bytes(8), bytes.data(), extents) != checksum);
  CHECK(id.Name().starts_with(FolderOfObjects("t", "")));

  for (const ObjectId& other : {ObjectId(other_space, "key", 0), ObjectId(cleared, "key", 0),
                                ObjectId(space, "kez", 0), ObjectId(space, "key", 1)}) {
    CHECK(other.Name() != id.Name());
    CHECK(absl::IsDataLoss(other.Decode(header).status()));
    CHECK(other.Checksum("note", Bytes(8), bytes.data(), extents) != checksum);
  }
  for (size_t at = 0; at < header.size(); ++at) {
    std::string damaged = header;
    damaged[at] ^= 1;
    CHECK(absl::IsDataLoss(id.Decode(damaged).status()));
  }
}

TEST_CASE("a fetch's plan makes the longest hit that the cache and the store have together") {
  std::mt19937 random(1);
  size_t extended = 0;
  for (int round = 0; round < 1000; ++round) {
    Shape shape{.groups = {{HitRule::kTrailingWindow, static_cast<uint32_t>(1 + random() % 5)}}};
    if (random() % 2 == 0) shape.groups.push_back({HitRule::kEverySegment});
    if (random() % 2 == 0) shape.groups.push_back({HitRule::kSnapshot});
    Survey survey;
    for (uint32_t slot = 0; slot < 2 * shape.groups.size(); ++slot)
      survey.slots.push_back({slot / 2, slot % 2});
    const size_t slots = survey.slots.size();
    const uint32_t length = 1 + random() % 80;
    std::vector<bool> local;
    std::vector<bool> anywhere;
    while (local.size() < length * slots) {
      const bool is_full = shape.groups[local.size() % slots / 2].rule == HitRule::kEverySegment;
      anywhere.push_back(random() % (is_full ? 100 : 5) != 0);
      local.push_back(anywhere.back() && random() % 2 == 0);
      survey.sizes.emplace_back(local.back() ? 1 : 0);
    }
    const uint32_t have = random() % length;
    const auto ask = [&](std::span<const SegmentPlace> places) {
      std::vector<bool> found;
      for (const auto [position, slot] : places) found.push_back(anywhere[position * slots + slot]);
      return absl::StatusOr<std::vector<bool>>(found);
    };
    const uint32_t hit = LongestByTrial(shape, survey, have, local);
    const uint32_t best = LongestByTrial(shape, survey, have, anywhere);
    const std::vector<SegmentPlace> plan = Must(PlanFetch(shape, survey, have, hit, ask));
    for (const auto [position, slot] : plan) {
      REQUIRE((anywhere[position * slots + slot] && !local[position * slots + slot]));
      REQUIRE(position >= FirstNeeded(shape.groups[slot / 2], have, best));
      local[position * slots + slot] = true;
    }
    REQUIRE(LongestByTrial(shape, survey, have, local) == best);
    extended += plan.empty() ? 0 : 1;
  }
  CHECK(extended > 300);
}

TEST_CASE_METHOD(TwoNodesAndRedis, "a position's note reaches the other node with its segment") {
  const KeyChain keys = ChainNamed(1, 1);
  const RawWorker writer(one.config.runtime_dir);
  v1::WriteRequest write;
  write.mutable_begin()->set_worker_token(writer.attached.worker_token());
  *write.mutable_begin()->mutable_chain() = writer.ChainOf(keys);
  write.mutable_begin()->add_segments()->set_size_bytes(2);
  write.mutable_begin()->add_notes()->set_data("token ids");
  write.set_data("kv");
  v1::PublishResult written;
  Must(writer.Exchange("Write", write, written));
  REQUIRE(Eventually([&] { return one.Status().remote().writes() == 1; }));

  const RawWorker reader(other.config.runtime_dir);
  v1::AcquireRequest acquire;
  *acquire.mutable_chain() = reader.ChainOf(keys);
  v1::AcquireReply acquired;
  Must(reader.Call("Acquire", acquire, acquired));
  REQUIRE(acquired.hit().length() == 1);
  v1::WatchRequest watch;
  watch.set_worker_token(reader.attached.worker_token());
  watch.set_namespace_id(reader.namespace_id);
  const auto stream = reader.Open("Watch", Clock::now() + std::chrono::seconds(30));
  stream->WriteLast(watch);
  v1::WatchReply snapshot;
  while (snapshot.positions().empty()) REQUIRE(stream->Read(snapshot));
  CHECK(snapshot.positions(0).note() == "token ids");
}

TEST_CASE_METHOD(TwoNodesAndRedis,
                 "workers that miss at once share one fetch, after an outage too") {
  const Bytes segment = MiB(1) + KiB(4);
  TestWorker writer(one.config.runtime_dir, segment, 8);
  TestWorker reader(other.config.runtime_dir, segment, 8);
  for (uint32_t round = 1; round <= 2; ++round) {
    const KeyChain keys = ChainNamed(round, 8);
    Must(writer.Publish(keys).status);
    REQUIRE(Eventually([&] { return one.Status().remote().writes() == 8 * round; }));
    std::array<uint32_t, 4> lengths{};
    std::vector<std::jthread> askers;
    askers.reserve(lengths.size());
    for (uint32_t& length : lengths) {
      askers.emplace_back([&] {
        length = reader.client.Acquire(reader.space, keys, {.timeout = std::chrono::minutes(1)})
                     .length();
      });
    }
    askers.clear();
    CHECK(lengths == std::array<uint32_t, 4>{8, 8, 8, 8});
    CHECK(reader.Restore(keys).valid_length == 8);
    CHECK(other.Status().remote().reads() == 8 * round);

    server.reset();
    AwaitStore(/*in_use=*/false);
    StartRedis();
    AwaitStore(/*in_use=*/true);
  }
}

}  // namespace kvtier::daemon
