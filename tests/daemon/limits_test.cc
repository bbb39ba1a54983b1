// Each stated limit is reached, and passing it is refused by name.
#include <numeric>

#include "base/limits.h"
#include "tests/support/checks.h"
#include "tests/support/core_rig.h"
#include "tests/support/raw_worker.h"
#include "tests/support/test_daemon.h"
#include "tests/support/test_worker.h"

namespace kvtier {
namespace {

const auto kAtLimit = IsError(Code::kResourceExhausted, "limit");

TEST_CASE("a million-token prompt in 16-token segments is stored and restored in single calls") {
  constexpr uint32_t kSegments = 1'000'000 / 16;
  constexpr TransferOptions kPatient{.timeout = std::chrono::minutes(2)};
  TestDaemon daemon({"--ram", "256MiB"});
  TestWorker worker(daemon.runtime_dir(), Bytes(64), kSegments);
  const KeyChain keys = ChainNamed(1, kSegments);
  CHECK(worker.Publish(keys, Path::kRegion, kPatient).Count(Outcome::kStored) == kSegments);
  const Lease lease = worker.client.Acquire(worker.space, keys, {.timeout = kPatient.timeout});
  CHECK(worker.Load(lease, keys, Path::kRegion, kPatient).valid_length == kSegments);

  const auto probe = [&](size_t count) {
    return worker.client
        .Probe(worker.space, KeyChain{std::string(count * 32, 'k')}, {.timeout = kPatient.timeout})
        .status;
  };
  Must(probe(kMaxKeysPerCall));
  CHECK_THAT(probe(kMaxKeysPerCall + 1), IsError(Code::kInvalidArgument, "131072"));
  CHECK_THAT(probe(kMaxMessageBytes.count() / 32), IsError(Code::kResourceExhausted, "33554432"));
}

TEST_CASE("workers and regions and queued bytes are limited") {
  TestDaemon daemon({"--ram", "1MiB"});
  const RawWorker raw(daemon.runtime_dir());
  SECTION("workers") {
    std::vector<std::unique_ptr<client::Stream>> attached;
    for (v1::AttachReply reply;
         attached.emplace_back(raw.Open("Attach"))->Write(v1::AttachRequest()) &&
         attached.back()->Read(reply);) {
    }
    CHECK(attached.size() == kMaxWorkers);
    CHECK_THAT(attached.back()->Finish(), kAtLimit);
  }
  SECTION("regions") {
    const SharedMemory memory = Must(SharedMemory::Create(KiB(4)));
    for (size_t i = 0; i < kMaxRegionsPerWorker; ++i) Must(raw.Register(memory.buffer().fd));
    CHECK_THAT(raw.Register(memory.buffer().fd).status(), kAtLimit);
  }
  SECTION("queued bytes") {
    v1::WriteRequest request;
    request.mutable_begin()->set_worker_token(raw.attached.worker_token());
    *request.mutable_begin()->mutable_chain() = raw.ChainOf(ChainNamed(1, 1));
    for (uint64_t i = 0; i <= kMaxQueuedBytesPerWorker / GiB(1); ++i)
      request.mutable_begin()->add_segments()->set_size_bytes(GiB(1).count());
    v1::PublishResult result;
    CHECK_THAT(raw.Exchange("Write", request, result), IsError(Code::kResourceExhausted, "1 TiB"));
  }
}

TEST_CASE("leases and namespaces are limited") {
  using daemon::CoreRig;
  CoreRig rig(CoreRig::Pages(4, 0));
  rig.Publish("a");
  for (size_t i = 0; i < kMaxLeasesPerWorker; ++i) rig.Acquire("a");
  CHECK_THAT(rig.cache().Acquire({CoreRig::kWorker}).status(), kAtLimit);

  uint32_t opened = 1;
  const auto open = [&](uint64_t worker) {
    NamespaceRecord record{.model = "model", .shape = {Tokens(1)}};
    std::memcpy(record.digest.data(), &opened, sizeof opened);
    absl::Status status = rig.cache().OpenNamespace(daemon::WorkerId{worker}, record);
    opened += status.ok() ? 1 : 0;
    return status;
  };
  for (uint64_t worker = 1; worker <= 4; ++worker) {
    while (open(worker).ok()) {
    }
    CHECK(opened == worker * kMaxNamespacesPerWorker);
  }
  CHECK_THAT(open(5), IsError(Code::kResourceExhausted, "4096 namespaces"));
}

TEST_CASE(
    "a full table of namespaces gives up the unused ones, oldest first, but not a pinned one") {
  using namespace daemon;
  Cache cache(CoreRig::Pages(2 * kMaxNamespaces, 0));
  const KeyChain keys = ChainNamed(1, 1);
  const auto open = [&](uint32_t name) {
    NamespaceRecord record{.model = name == 0 ? "pinned" : "policy", .shape = {Tokens(1)}};
    std::memcpy(record.digest.data(), &name, sizeof name);
    Must(cache.OpenNamespace(CoreRig::kWorker, record));
    return ChainRef{record.digest, keys};
  };
  const auto store = [&](uint32_t name) {
    const TransferId id{name + 1};
    Must(cache.StartPublish({id, CoreRig::kWorker, open(name), 0, {{0, 0, KiB(4)}}, Time::max()}));
    cache.Complete(daemon::CopyDone{id, 0, true});
    cache.Confirm(id);
    cache.TakeOrders();
  };
  const auto close = [&](uint32_t name) {
    cache.CloseNamespace(CoreRig::kWorker, open(name).space);
  };
  const auto has = [&](uint32_t name) {
    return Must(cache.Probe(CoreRig::kWorker, open(name), 0)).length == 1;
  };
  store(0);
  for (Sweep pin{Chore::kPin}; cache.Continue(pin);) {
  }
  close(0);
  store(1);  // It stays open.
  constexpr uint32_t kUpdates = 100'000;
  for (uint32_t name = 2; name < kUpdates; ++name) {
    store(name);
    close(name);
    if (name % 1000 == 0) close(2);  // Used now and then.
  }
  CHECK(cache.Status().namespaces <= kMaxNamespaces);
  CHECK(cache.Status().entries <= kMaxNamespaces);
  for (const uint32_t kept : {0U, 1U, 2U, kUpdates - 4000, kUpdates - 1}) CHECK(has(kept));
  CHECK_FALSE(has(kUpdates - 4100));
}

}  // namespace
}  // namespace kvtier
