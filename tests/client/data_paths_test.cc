// The client library against the real daemon.
#include <algorithm>
#include <deque>
#include <future>
#include <thread>

#include "base/limits.h"
#include "bench/harness/payload.h"
#include "tests/support/checks.h"
#include "tests/support/test_daemon.h"
#include "tests/support/test_worker.h"

namespace kvtier {
namespace {

TEST_CASE("what one path publishes every path restores even when it is larger than RAM") {
  const Path in = GENERATE(Path::kRegion, Path::kPrivate, Path::kInline);
  const char* arena_view = GENERATE("on", "off");
  TestDaemon daemon({"--ram", "12MiB", "--ssd", "64MiB", "--arena-view", arena_view});
  TestWorker worker(daemon.runtime_dir(), MiB(3) + Bytes(13), 12);
  const KeyChain keys = ChainNamed(1, 12);
  REQUIRE(worker.Publish(KeySpan(keys).First(2), in).Count(Outcome::kStored) == 2);
  const PublishResult published = worker.Publish(keys, in);
  CHECK(published.Count(Outcome::kDuplicate) == 2);
  CHECK(published.Count(Outcome::kStored) == 10);
  CHECK(published.timings[Phase::kExport]);
  for (const Path out : {Path::kRegion, Path::kPrivate, Path::kInline}) {
    const LoadResult result = worker.Restore(keys, out);
    Must(result.status);
    CHECK(result.valid_length == 12);
    CHECK(result.timings[Phase::kVerify]);
  }
  CHECK(Eventually([&] { return daemon.Status().leases() + daemon.Status().loads() == 0; }));
}

TEST_CASE("a segment moves between different layouts and touches nothing else") {
  TestDaemon daemon({"--ram", "4MiB"});
  Client client({.runtime_dir = daemon.runtime_dir()});
  const Namespace space = Must(client.Open(TestWorker::Spec()));
  const Bytes page(40000);
  // Two layers in separate buffers, each [block][K or V], against one buffer of [layer][K or
  // V][block].
  const std::array layers = {Must(SharedMemory::Create(page * 8)),
                             Must(SharedMemory::Create(page * 8))};
  const SharedMemory whole = Must(SharedMemory::Create(page * 16));
  const Region from =
      Must(client.Register({layers[0].buffer(), layers[1].buffer()},
                           {4, {{0, {}, page * 2, page * 2}, {1, {}, page * 2, page * 2}}}));
  const Region to = Must(client.Register(
      {whole.buffer()},
      {4, {{0, {}, page, page, {{2, page * 4}}}, {0, page * 8, page, page, {{2, page * 4}}}}}));
  for (size_t layer = 0; layer < 2; ++layer)
    bench::FillPayload("layer", layer, layers[layer].bytes());

  const KeyChain keys = ChainNamed(1, 1);
  Must(client.Publish(space, keys, {{0, 0, from, {.blocks = {3, 0}}}}).Wait().status);
  const LoadResult result =
      client.Load(client.Acquire(space, keys), {{0, 0, to, {.blocks = {1, 2}}}}).Wait();
  CHECK(result.valid_length == 1);
  CHECK(result.timings[Phase::kImport]);
  CHECK_FALSE(result.timings[Phase::kRead]);

  std::vector<std::byte> expected(whole.bytes().size());
  for (size_t tensor = 0; tensor < 4; ++tensor) {
    for (const auto& [source, target] : {std::pair{3, 1}, {0, 2}}) {
      std::copy_n(layers[tensor / 2].bytes().begin() + (page * (source * 2 + tensor % 2)).count(),
                  page.count(), expected.begin() + (page * (tensor * 4 + target)).count());
    }
  }
  CHECK(std::ranges::equal(whole.bytes(), expected));
}

TEST_CASE("a view shows segments in place and says whether its lease held") {
  TestDaemon daemon({"--ram", "4MiB", "--arena-view", "on"});
  TestWorker worker(daemon.runtime_dir(), KiB(64), 3);
  const KeyChain keys = ChainNamed(1, 3);
  worker.Publish(keys);
  Lease lease = worker.client.Acquire(worker.space, keys, {.have = 1});
  View view = worker.client.OpenView(lease, 0);
  REQUIRE(view.segments().size() == 2);
  for (const View::Segment& segment : view.segments())
    CHECK(bench::IsPayload(KeySpan(keys)[segment.position], 0, segment.pieces.at(0)));
  CHECK(view.end_position() == 3);
  const bool ends_first = GENERATE(false, true);
  if (ends_first) CHECK(lease.Release());
  CHECK(view.Close() == !ends_first);
}

TEST_CASE("by default a view shows a copy of the leased segments, and the arena is never mapped") {
  TestDaemon daemon({"--ram", "1MiB"});
  TestWorker worker(daemon.runtime_dir(), KiB(64), 12);
  const KeyChain keys = ChainNamed(1, 12);
  worker.Publish(keys);
  Lease lease = worker.client.Acquire(worker.space, keys, {.have = 1});
  View view = worker.client.OpenView(lease, 2, KiB(200));
  CHECK(view.end_position() == 5);
  CHECK(worker.client.OpenView(lease, 10).end_position() == 12);
  CHECK(worker.Load(lease, keys, Path::kPrivate).valid_length == 12);
  CHECK_THAT(ReadFile("/proc/self/maps"), !Catch::Contains("kvtier-arena"));

  CHECK(lease.Release());
  for (const uint32_t name : {2, 3}) worker.Publish(ChainNamed(name, 12));
  REQUIRE(view.segments().size() == 3);
  for (const View::Segment& segment : view.segments())
    CHECK(bench::IsPayload(KeySpan(keys)[segment.position], 0, segment.pieces.at(0)));
  CHECK_FALSE(view.Close());
}

TEST_CASE("many long restores from the SSD at once are all delivered") {
  TestDaemon daemon({"--ram", "4MiB", "--ssd", "64MiB", "--arena-view", GENERATE("on", "off")});
  constexpr uint32_t kUsers = 12;
  constexpr uint32_t kLength = 8;
  std::deque<TestWorker> users;
  for (uint32_t name = 0; name < kUsers; ++name)
    users.emplace_back(daemon.runtime_dir(), KiB(256), kLength).Publish(ChainNamed(name, kLength));
  daemon.Flush();
  const auto restore = [&](uint32_t name) {
    TestWorker& user = users[name];
    const Lease lease = user.client.Acquire(user.space, ChainNamed(name, kLength),
                                            {.timeout = std::chrono::seconds(30)});
    uint32_t right = 0;
    for (uint32_t position = 0; position < lease.length();) {
      View view = user.client.OpenView(lease, position);
      for (const View::Segment& segment : view.segments()) {
        std::vector<std::byte> bytes;
        for (const auto& piece : segment.pieces)
          bytes.insert(bytes.end(), piece.begin(), piece.end());
        right += bench::IsPayload(KeySpan(ChainNamed(name, kLength))[segment.position], 0, bytes);
      }
      std::this_thread::sleep_for(std::chrono::milliseconds(20));
      if (!view.Close() || view.result().shortfall != Shortfall::kNone) break;
      position = view.end_position();
    }
    return right;
  };
  std::vector<std::future<uint32_t>> restores;
  for (uint32_t name = 0; name < kUsers; ++name)
    restores.push_back(std::async(std::launch::async, restore, name));
  for (auto& right : restores) CHECK(right.get() == kLength);
}

TEST_CASE(
    "a namespace is closed when its last handle goes, so a worker can go through any number") {
  TestDaemon daemon({"--ram", "64MiB"});
  TestWorker worker(daemon.runtime_dir(), KiB(4), 1);
  const KeyChain keys = ChainNamed(1, 1);
  NamespaceSpec spec = TestWorker::Spec();
  size_t stored = 0;
  for (size_t update = 0; update < kMaxNamespacesPerWorker + 50; ++update) {
    spec.weights = std::to_string(update / 2 * 2);  // Each is also opened again as it is closed.
    if (update % 2 == 1) Must(worker.client.Open(TestWorker::Spec()));
    for (const char* shade : {"a", "b"}) {
      spec.quantization = shade;
      const PublishResult result =
          worker.client.Publish(Must(worker.client.Open(spec)), keys, worker.Place(0, 1)).Wait();
      Must(result.status);
      stored += result.Count(Outcome::kStored);
    }
  }
  CHECK(stored == kMaxNamespacesPerWorker + 50);
  CHECK(worker.Publish(keys).Count(Outcome::kStored) == 1);
}

TEST_CASE("a namespace that the daemon has no room for gives misses until it has") {
  TestDaemon daemon({"--ram", "1MiB"});
  Client client({.runtime_dir = daemon.runtime_dir()});
  NamespaceSpec spec = TestWorker::Spec();
  std::vector<Namespace> spaces;
  while (spaces.size() <= kMaxNamespacesPerWorker) {
    spec.weights = std::to_string(spaces.size());
    spaces.push_back(Must(client.Open(spec)));
  }
  const auto probe = [&] { return client.Probe(spaces.back(), ChainNamed(1, 1)).status; };
  CHECK_THAT(probe(), IsError(Code::kResourceExhausted, "close some"));
  spaces.front() = nullptr;
  CHECK(Eventually([&] { return probe().ok(); }));
}

TEST_CASE("a hit needs every shard and other ranks load by the lease's token") {
  TestDaemon daemon({"--ram", "4MiB"});
  NamespaceSpec spec = TestWorker::Spec();
  spec.shape.tensor_parallel = 2;
  TestWorker scheduler(daemon.runtime_dir(), KiB(4), 1, spec);
  std::array ranks = {TestWorker(daemon.runtime_dir(), KiB(8), 4, spec),
                      TestWorker(daemon.runtime_dir(), KiB(12), 4, spec)};
  const KeyChain keys = ChainNamed(1, 4);
  ranks[0].Publish(keys, Path::kRegion, {.shard = 0});
  CHECK_FALSE(scheduler.client.Acquire(scheduler.space, keys).is_hit());
  ranks[1].Publish(KeySpan(keys).First(3), Path::kRegion, {.shard = 1});

  Lease lease = scheduler.client.Acquire(scheduler.space, keys);
  for (uint32_t shard = 0; shard < 2; ++shard) {
    for (const Path path : {Path::kRegion, Path::kPrivate, Path::kInline}) {
      CHECK(ranks[shard]
                .Load(ranks[shard].client.Join(lease.token()), keys, path, {.shard = shard})
                .valid_length == 3);
    }
  }
  CHECK(lease.Release());
  CHECK_FALSE(TestWorker(daemon.runtime_dir(), KiB(8), 4).Restore(keys).valid_length);
}

TEST_CASE("leases and regions are given back when their last handle goes") {
  TestDaemon daemon({"--ram", "4MiB"});
  TestWorker worker(daemon.runtime_dir(), KiB(4), 2);
  const KeyChain keys = ChainNamed(1, 2);
  worker.Publish(keys);
  Lease lease;
  for (int repeat = 0; repeat < 3; ++repeat)
    lease = worker.client.Acquire(worker.space, keys, {.request_id = "request"});
  CHECK(worker.Load(lease, keys).valid_length == 2);
  for (int repeat = 0; repeat < 200; ++repeat) {
    lease = {};
    lease = worker.client.Acquire(worker.space, keys, {.request_id = "request"});
    Must(worker.Load(lease, keys).status);
  }
  CHECK(daemon.Status().requests() == 1);
  lease = {};
  worker.region = nullptr;
  CHECK(Eventually([&] { return daemon.Status().leases() + daemon.Status().regions() == 0; }));
}

TEST_CASE("threads of one client publish and restore overlapping chains under pressure") {
  TestDaemon daemon({"--ram", "1MiB", "--ssd", "4MiB"});
  constexpr uint32_t kThreads = 6;
  constexpr uint32_t kLength = 8;
  TestWorker worker(daemon.runtime_dir(), KiB(32), kThreads * kLength);
  const auto serve = [&](uint32_t thread) {
    size_t restored = 0;
    std::vector<Placement> placements = worker.Place(thread * kLength, (thread + 1) * kLength);
    for (Placement& placement : placements) placement.position %= kLength;
    const auto block = [&](uint32_t position) { return worker.Block(thread * kLength + position); };
    for (uint32_t request = 0; request < 60; ++request) {
      const KeyChain chain = ChainNamed((request * request + thread) % 23, kLength);
      const KeySpan keys = chain;
      const Lease lease =
          worker.client.Acquire(worker.space, keys, {.timeout = std::chrono::seconds(30)});
      const LoadResult loaded =
          worker.client
              .Load(lease, {placements.begin(), placements.begin() + lease.length()},
                    {.progress = true})
              .Wait();
      for (uint32_t position = 0; position < kLength; ++position) {
        if (position < loaded.valid_length && !bench::IsPayload(keys[position], 0, block(position)))
          throw std::runtime_error("wrong bytes");
        bench::FillPayload(keys[position], 0, block(position));
      }
      if (!loaded.status.ok() ||
          !worker.client.Publish(worker.space, keys, placements).Wait().status.ok())
        throw std::runtime_error("failed call");
      restored += loaded.valid_length;
    }
    return restored;
  };
  std::vector<std::future<size_t>> threads;
  for (uint32_t thread = 0; thread < kThreads; ++thread)
    threads.push_back(std::async(std::launch::async, serve, thread));
  for (auto& thread : threads) CHECK(thread.get() > 0);
}

}  // namespace
}  // namespace kvtier
