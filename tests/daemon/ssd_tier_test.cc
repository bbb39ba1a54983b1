// The whole daemon on real files, with a disk that the test disturbs.
#include <filesystem>

#include "tests/support/checks.h"
#include "tests/support/test_daemon.h"
#include "tests/support/test_worker.h"

namespace kvtier {
namespace {

namespace fs = std::filesystem;

struct SsdRig : EmbeddedDaemon {
  SsdRig() : EmbeddedDaemon(MiB(4), MiB(16)) {}

  // Leaves the chain on the SSD only.
  void PublishAndRestart() {
    Restart();
    REQUIRE(worker.Publish(keys).Count(Outcome::kStored) == 8);
    Restart();
  }

  // The client may need a moment to notice that its old daemon has gone.
  void Restart() {
    EmbeddedDaemon::Restart();
    REQUIRE(Eventually([&] { return worker.client.Probe(worker.space, keys).status.ok(); }));
  }

  const KeyChain keys = ChainNamed(1, 8);
  TestWorker worker{config.runtime_dir, KiB(256), 8};
};

TEST_CASE_METHOD(SsdRig,
                 "every kind of I/O restores the same bytes and status says which is in use") {
  config.ssd.io_uring = GENERATE(true, false);
  config.ssd.direct_io = GENERATE(true, false);
  disk.short_transfers = GENERATE(true, false);
  PublishAndRestart();
  CHECK(worker.Restore(keys).valid_length == 8);
  CHECK(worker.last_hit.PositionsIn(Tier::kSsd) == 8);
  CHECK(disk.syncs > 0);
  const v1::SsdStatus ssd = Status().ssd();
  CHECK((ssd.io_uring() == config.ssd.io_uring && ssd.direct_io() == config.ssd.direct_io) ==
        ssd.fallback_reason().empty());
}

TEST_CASE_METHOD(SsdRig, "a flipped bit on the disk shortens the hit on every path") {
  const Path path = GENERATE(Path::kRegion, Path::kPrivate, Path::kInline);
  config.arena_view = GENERATE(true, false);
  PublishAndRestart();
  disk.Stall();  // Or the read-ahead could drop the segment before the load asks for it.
  FlipByte(dir / "ssd/kvtier.data", KiB(256) * 5 + Bytes(77));
  const Lease lease = worker.client.Acquire(worker.space, keys);
  disk.Resume();
  const LoadResult result = worker.Load(lease, keys, path);
  Must(result.status);
  CHECK(result.valid_length == 5);
  CHECK(result.shortfall == Shortfall::kDamaged);
  CHECK(Status().ssd().damaged_segments() == 1);
  CHECK(worker.Publish(keys, path).Count(Outcome::kStored) == 1);
  CHECK(worker.Restore(keys, path).valid_length == 8);
}

TEST_CASE_METHOD(SsdRig, "a passing read error is a short load and drops nothing") {
  PublishAndRestart();
  disk.read_error = EIO;
  CHECK(worker.Restore(keys).shortfall == Shortfall::kReadError);
  disk.read_error = 0;
  CHECK(Eventually([&] { return worker.Restore(keys).valid_length == 8; }));
  CHECK(Status().ssd().damaged_segments() == 0);
}

TEST_CASE_METHOD(SsdRig, "when writes fail RAM keeps serving and flush and status say why") {
  const bool at_reserve = GENERATE(false, true);
  Restart();
  if (at_reserve) config.ssd.min_free = GiB(1 << 20);
  if (!at_reserve) disk.write_error = ENOSPC;
  const char* cause = at_reserve ? "--min-free" : "No space left";
  Restart();
  worker.Publish(keys);
  CHECK_THAT(admin().Flush().status(), IsError(Code::kUnavailable, cause));
  CHECK_THAT(Status().ssd().write_error(), Catch::Contains(cause));
  CHECK(worker.Restore(keys).valid_length == 8);
  if (at_reserve) return;
  disk.write_error = 0;
  CHECK(Eventually([&] { return TierIn(Status(), Tier::kSsd).segments() == 8; }));
}

TEST_CASE_METHOD(
    SsdRig, "a hung disk does not stall warm hits and a load that waits for it can be cancelled") {
  PublishAndRestart();
  disk.Stall();
  const KeyChain warm = ChainNamed(2, 4);
  CHECK(worker.Publish(warm).Count(Outcome::kStored) == 4);
  CHECK(worker.Restore(warm).valid_length == 4);

  const PendingLoad load =
      worker.client.Load(worker.client.Acquire(worker.space, keys), worker.Place(0, 8),
                         {.timeout = std::chrono::milliseconds(50)});
  CHECK(absl::IsDeadlineExceeded(load.Wait().status));
  REQUIRE(load.BlocksAreFree(std::chrono::seconds(30)));
  std::ranges::fill(worker.memory.bytes(), std::byte{7});
  disk.Resume();
  REQUIRE(Eventually([&] {
    return worker.client.Probe(worker.space, keys).hit.PositionsIn(Tier::kRam) > 0 &&
           Status().loads() == 0;
  }));
  CHECK(std::ranges::count(worker.memory.bytes(), std::byte{7}) ==
        std::ssize(worker.memory.bytes()));
}

TEST_CASE_METHOD(SsdRig,
                 "damage to the store's files costs hits but neither the start nor a wrong byte") {
  PublishAndRestart();
  const fs::path copy = dir / "copy";
  config.ssd.directories = {dir / "unused"};
  Restart();
  fs::copy(dir / "ssd", copy);
  config.ssd.directories = {copy};
  uint32_t expected = 0;
  SECTION("the index is garbage") { WriteFile(copy / "kvtier.index", std::string(8192, 'x')); }
  SECTION("the manifest is gone") { fs::remove(copy / "kvtier.manifest"); }
  SECTION("the data is cut off") {
    fs::resize_file(copy / "kvtier.data", (KiB(256) * 3 + Bytes(100)).count());
    expected = 3;
  }
  SECTION("nothing is damaged") { expected = 8; }
  Restart();
  CHECK(worker.Restore(keys).valid_length == expected);
  CHECK(worker.Publish(keys).Count(Outcome::kStored) == 8 - expected);
  Restart();
  CHECK(worker.Restore(keys).valid_length == 8);
}

TEST_CASE_METHOD(SsdRig, "EAGAIN from the ring is no fault of the disk") {
  disk.refuses_unless_blocking = true;
  PublishAndRestart();
  CHECK(worker.Restore(keys).valid_length == 8);
  CHECK(Status().ssd().state() == "in_service");
}

TEST_CASE_METHOD(SsdRig, "a device whose direct I/O does not fit the pages gets the page cache") {
  disk.direct_alignment = GENERATE(KiB(16), Bytes(0));
  PublishAndRestart();
  CHECK_FALSE(Status().ssd().direct_io());
  CHECK_THAT(Status().ssd().fallback_reason(), Catch::Contains(dir / "ssd"));
  CHECK(worker.Restore(keys).valid_length == 8);
}

TEST_CASE_METHOD(SsdRig, "what a failed sync has lost is written again and nothing else is") {
  PublishAndRestart();
  REQUIRE(worker.Restore(keys).valid_length == 8);
  disk.syncs_to_fail = 1;
  const KeyChain later = ChainNamed(2, 4);
  REQUIRE(worker.Publish(later).Count(Outcome::kStored) == 4);
  REQUIRE(Eventually([&] { return disk.syncs_to_fail == 0 && admin().Flush().ok(); }));
  const v1::StatusReply status = Status();
  CHECK(Bytes(TierIn(status, Tier::kSsd).written_bytes() - status.ssd().index_written_bytes()) <=
        KiB(256) * 8);
  Restart();
  CHECK(worker.Restore(keys).valid_length == 8);
  CHECK(worker.Restore(later).valid_length == 4);
  CHECK(Status().ssd().damaged_segments() == 0);
}

TEST_CASE_METHOD(SsdRig, "files that are taken from a running daemon are noticed and made again") {
  PublishAndRestart();
  const KeyChain warm = ChainNamed(2, 4);
  REQUIRE(worker.Publish(warm).Count(Outcome::kStored) == 4);
  Must(admin().Flush());
  const fs::path ssd = dir / "ssd";
  uint32_t kept = 0;
  SECTION("the directory is deleted") { fs::remove_all(ssd); }
  SECTION("one file is deleted") { fs::remove(ssd / GENERATE("kvtier.data", "kvtier.index")); }
  SECTION("one file is emptied") {
    fs::resize_file(ssd / GENERATE("kvtier.data", "kvtier.index"), 0);
  }
  SECTION("the data file is replaced") {
    WriteFile(dir / "other", std::string(fs::file_size(ssd / "kvtier.data"), 'x'));
    fs::rename(dir / "other", ssd / "kvtier.data");
  }
  SECTION("only the manifest is deleted") {
    fs::remove(ssd / "kvtier.manifest");
    kept = 8;
  }
  SECTION("the log is deleted") {
    fs::remove(ssd / "kvtier.index-wal");
    kept = 8;
  }
  // However soon it comes, a flush counts only what a restart will find.
  absl::StatusOr<v1::FlushReply> flushed;
  REQUIRE(Eventually([&] { return (flushed = admin().Flush()).ok(); }));
  CHECK(flushed->ssd_segments() == kept + 4);
  CHECK(Status().ssd().state() == "in_service");
  Restart();
  CHECK(worker.Restore(keys).valid_length == kept);
  CHECK(worker.Restore(warm).valid_length == 4);
  CHECK(Status().ssd().damaged_segments() == 0);
}

TEST_CASE_METHOD(SsdRig, "a store that is away leaves RAM serving and comes back whole") {
  PublishAndRestart();
  Must(admin().Pin({}));
  const bool at_start = GENERATE(false, true);
  const std::vector<std::string> directories = config.ssd.directories;
  if (at_start) {
    config.ssd.directories.clear();
    Restart();
    config.ssd.directories = directories;
  }
  const fs::path ssd = dir / "ssd";
  fs::rename(ssd, dir / "away");
  fs::create_directory_symlink(dir / "unplugged/ssd", ssd);
  if (at_start) Restart();
  REQUIRE(Eventually([&] { return Status().ssd().state() == "out_of_service"; }));
  CHECK(worker.Restore(keys).valid_length == 0);
  CHECK(worker.Publish(ChainNamed(1, 3)).Count(Outcome::kStored) == 3);
  CHECK(worker.Publish(ChainNamed(2, 4)).Count(Outcome::kStored) == 4);
  CHECK(worker.Restore(keys).valid_length == 3);
  CHECK_THAT(admin().Flush().status(), IsError(Code::kUnavailable, dir / "ssd"));
  Must(admin().Invalidate("another model"));

  fs::create_directory(dir / "unplugged.new");
  fs::rename(dir / "away", dir / "unplugged.new/ssd");
  fs::rename(dir / "unplugged.new", dir / "unplugged");
  REQUIRE(Eventually([&] { return admin().Flush().ok(); }));
  CHECK(Bytes(Status().pinned_bytes()) == KiB(256) * 8);
  CHECK(worker.Restore(keys).valid_length == 8);
  Restart();
  CHECK(worker.Restore(keys).valid_length == 8);
  CHECK(worker.Restore(ChainNamed(2, 4)).valid_length == 4);
}

TEST_CASE("defaults that are too low for an existing store are raised when it is opened") {
  EmbeddedDaemon daemon(MiB(4), MiB(16));
  daemon.Restart();
  const KeyChain keys = ChainNamed(1, 40);
  Must(TestWorker(daemon.config.runtime_dir, KiB(256), 40).Publish(keys).status);
  daemon.config.ssd.budget = MiB(4);
  daemon.config.ssd.may_shrink = false;
  daemon.config.max_segments = 16;
  daemon.Restart();
  CHECK(TestWorker(daemon.config.runtime_dir, KiB(256), 40).Restore(keys).valid_length == 40);
}

TEST_CASE("a lower budget is met without holes and keeps the most recent and the pinned") {
  EmbeddedDaemon daemon(MiB(4), MiB(32));
  daemon.disk.can_punch = false;
  if (GENERATE(false, true)) daemon.config.ssd.directories = {daemon.dir / "a", daemon.dir / "b"};
  const auto on_disk = [&] {
    Bytes total;
    for (const std::string& directory : daemon.config.ssd.directories)
      total += DiskUsage(directory);
    return total;
  };
  daemon.Restart();
  const auto worker = [&](const std::string& model) {
    return std::make_unique<TestWorker>(daemon.config.runtime_dir, KiB(300), 4,
                                        NamespaceSpec{.model = model, .shape = {Tokens(16)}});
  };
  for (uint32_t name = 0; name < 22; ++name) {
    worker(name == 12 ? "pinned" : "test")->Publish(ChainNamed(name, 4));
    Must(daemon.admin().Flush());
  }
  v1::PinRequest pin;
  pin.set_model("pinned");
  Must(daemon.admin().Pin(pin));
  REQUIRE(on_disk() > MiB(24));

  daemon.config.ssd.budget = MiB(8);
  if (v1::SetLimitsRequest limits; GENERATE(false, true)) {
    limits.set_ssd_bytes(MiB(8).count());
    CHECK(Bytes(Must(daemon.admin().SetLimits(limits)).disk_bytes()) <= MiB(8));
  }
  daemon.Restart();
  CHECK(on_disk() <= MiB(8));
  CHECK(worker("pinned")->Restore(ChainNamed(12, 4)).valid_length == 4);
  for (const uint32_t name : {19, 20, 21})
    CHECK(worker("test")->Restore(ChainNamed(name, 4)).valid_length == 4);
  CHECK(Eventually([&] { return daemon.admin().Clear("").ok() && on_disk() < MiB(1); }));
}

TEST_CASE("the SSD stays within its budget under churn and after the budget is lowered") {
  EmbeddedDaemon daemon(MiB(2), MiB(24));
  const Bytes segment = GENERATE(KiB(4), KiB(200));
  const uint32_t length = MiB(1) / segment;
  for (const Bytes budget : {MiB(24), MiB(5)}) {
    daemon.config.ssd.budget = budget;
    daemon.Restart();
    TestWorker worker(daemon.config.runtime_dir, segment, length);
    for (uint32_t name = 0; name < 3 * (budget / MiB(1)); ++name) {
      REQUIRE(DiskUsage(daemon.dir / "ssd") <= budget);
      Must(worker.Publish(ChainNamed(name, length)).status);
    }
    CHECK(Bytes(Must(daemon.admin().Flush()).ssd_bytes()) > budget / 2);
    CHECK(DiskUsage(daemon.dir / "ssd") <= budget);
  }
}

}  // namespace
}  // namespace kvtier
