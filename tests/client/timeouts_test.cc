// The client with a daemon that is absent, frozen or restarted.
#include <algorithm>
#include <csignal>
#include <filesystem>

#include "tests/support/checks.h"
#include "tests/support/test_daemon.h"
#include "tests/support/test_worker.h"

namespace kvtier {
namespace {

constexpr TransferOptions kImpatient{.timeout = std::chrono::milliseconds(100)};
constexpr std::chrono::seconds kLong{30};

struct ClientRig {
  bool RegionIsAll(std::byte value) const {
    return std::ranges::count(worker.memory.bytes(), value) == std::ssize(worker.memory.bytes());
  }

  TestDaemon daemon{{"--ram", "4MiB", "--ssd", "8MiB"}};
  TestWorker worker{daemon.runtime_dir(), KiB(64), 4};
  const KeyChain keys = ChainNamed(1, 4);
};

TEST_CASE("without a daemon every call is a miss that does not wait for its deadline") {
  const auto dir = Must(bench::TempDir::Create());
  TestWorker worker(dir.path(), KiB(4), 2);
  const KeyChain keys = ChainNamed(1, 2);
  const auto absent = IsError(Code::kUnavailable, "no daemon is running");
  const Lease lease =
      worker.client.Acquire(worker.space, keys, {.have = 1, .timeout = Duration::max()});
  CHECK(lease.length() == 1);
  CHECK_THAT(lease.status(), absent);
  for (const Path path : {Path::kRegion, Path::kPrivate, Path::kInline}) {
    const PublishResult published = worker.Publish(keys, path, {.timeout = Duration::max()});
    CHECK_THAT(published.status, absent);
    CHECK(published.Count(Outcome::kAbandoned) == 2);
    CHECK(worker.Load(lease, keys, path).valid_length == 1);
  }
  CHECK_THAT(
      worker.client.Register({Buffer::Memfd(Must(CreateMemfd("unsealed", KiB(4))).get())}).status(),
      IsError(Code::kInvalidArgument, "F_SEAL_SHRINK"));
}

TEST_CASE_METHOD(
    ClientRig,
    "after a restart the client attaches and registers by itself and lets go of the old arena") {
  daemon.Stop(SIGTERM);
  daemon.Start({"--ram", "4MiB", "--ssd", "16MiB", "--arena-view", "on"});
  worker.Publish(keys);
  const Lease old = worker.client.Acquire(worker.space, keys);
  worker.Load(old, keys, Path::kPrivate);
  REQUIRE_THAT(ReadFile("/proc/self/maps"), Catch::Contains("kvtier-arena"));
  daemon.Flush();
  daemon.Stop(SIGKILL);
  CHECK(Eventually(
      [] { return ReadFile("/proc/self/maps").find("kvtier-arena") == std::string::npos; }));
  daemon.Start();
  CHECK(Eventually([&] { return daemon.Status().regions() == 1; }));
  CHECK_THAT(worker.Load(old, keys).status, IsError(Code::kNotFound, "lease is unknown"));
  CHECK(worker.Restore(keys).valid_length == 4);
}

TEST_CASE_METHOD(ClientRig,
                 "a load that times out keeps its blocks until the daemon lets go of them") {
  worker.Publish(keys);
  const Lease lease = worker.client.Acquire(worker.space, keys);
  daemon.Freeze();
  const PendingLoad load = worker.client.Load(lease, worker.Place(0, 4), kImpatient);
  CHECK(absl::IsDeadlineExceeded(load.Wait().status));
  CHECK(load.Wait().valid_length == 0);
  CHECK_FALSE(load.BlocksAreFree(std::chrono::milliseconds(200)));
  SECTION("by dying") {
    daemon.Stop(SIGKILL);
    CHECK(load.BlocksAreFree(kLong));
  }
  SECTION("by acknowledging the cancel") {
    daemon.Thaw();
    REQUIRE(load.BlocksAreFree(kLong));
    std::ranges::fill(worker.memory.bytes(), std::byte{7});
    CHECK(daemon.Stop(SIGTERM) == 0);
    CHECK(RegionIsAll(std::byte{7}));
  }
}

TEST_CASE_METHOD(
    ClientRig,
    "synchronous restores return by their deadline and leave the memory alone afterwards") {
  daemon.Stop(SIGTERM);
  daemon.Start({"--ram", "4MiB", "--arena-view", GENERATE("on", "off")});
  REQUIRE(Eventually([&] { return worker.Publish(keys).status.ok(); }));
  const Lease lease = worker.client.Acquire(worker.space, keys);
  worker.Load(lease, keys, Path::kPrivate);
  daemon.Freeze();
  for (const Path path : {Path::kPrivate, Path::kInline})
    CHECK(absl::IsDeadlineExceeded(worker.Load(lease, keys, path, kImpatient).status));
  CHECK(absl::IsDeadlineExceeded(
      worker.client.Probe(worker.space, keys, {.timeout = kImpatient.timeout}).status));
  daemon.Thaw();
  CHECK(daemon.Stop(SIGTERM) == 0);
  CHECK(RegionIsAll(std::byte{0}));
}

TEST_CASE_METHOD(ClientRig, "a source that was given up is never stored") {
  worker.Fill(keys);
  daemon.Freeze();
  const bool times_out = GENERATE(true, false);
  PendingPublish publish = worker.client.Publish(worker.space, keys, worker.Place(0, 4),
                                                 times_out ? kImpatient : TransferOptions{});
  if (!times_out) publish.Abandon();
  CHECK(publish.Wait().Count(Outcome::kAbandoned) == 4);
  std::ranges::fill(worker.memory.bytes(), std::byte{7});
  daemon.Thaw();
  CHECK(daemon.Stop(SIGTERM) == 0);
  daemon.Start();
  CHECK(TierIn(daemon.Status(), Tier::kSsd).segments() == 0);
}

TEST_CASE_METHOD(ClientRig,
                 "a frozen daemon holds up neither a new client nor the end of an old one") {
  worker.Publish(keys);
  auto other = std::make_unique<TestWorker>(daemon.runtime_dir(), KiB(64), 4);
  Lease lease = other->client.Acquire(other->space, keys);
  daemon.Freeze();
  const PendingLoad load =
      other->client.Load(lease, other->Place(0, 4), {.timeout = Duration::max()});
  // Its staging region is new, so this waits on memory.sock.
  CHECK(absl::IsDeadlineExceeded(other->Publish(keys, Path::kPrivate, kImpatient).status));
  other.reset();
  CHECK_FALSE(load.Wait().status.ok());
  CHECK_FALSE(lease.Release());
  CHECK_THAT(Client({.runtime_dir = daemon.runtime_dir()}).CheckDaemon(kImpatient.timeout),
             IsError(Code::kUnavailable, "does not answer"));
}

TEST_CASE_METHOD(ClientRig, "an invalidation also refuses a worker that has never been answered") {
  daemon.Stop(SIGTERM);
  std::filesystem::create_directory(daemon.dir / "later");
  Client early({.runtime_dir = daemon.dir / "later/run"});
  const Namespace space = Must(early.Open(TestWorker::Spec()));
  daemon.Start();
  const bool invalidated = GENERATE(false, true);
  if (invalidated) {
    REQUIRE(
        RunProgram({"kvtier", "invalidate", "test", "--yes", "--runtime-dir", daemon.runtime_dir()})
            .code == 0);
  }
  std::filesystem::create_directory_symlink(daemon.runtime_dir(), daemon.dir / "later/run");
  REQUIRE(Eventually([&] { return early.CheckDaemon().ok(); }));
  CHECK(early.Probe(space, keys).status.code() ==
        (invalidated ? Code::kFailedPrecondition : Code::kOk));
}

}  // namespace
}  // namespace kvtier
