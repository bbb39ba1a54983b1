// An invalidation or a clear holds, whatever happens to the daemon and its directories.
#include <csignal>
#include <filesystem>

#include "base/binary.h"
#include "base/sha256.h"
#include "storage/ssd/manifest.h"
#include "tests/support/programs.h"
#include "tests/support/test_worker.h"

namespace kvtier {
namespace {

namespace fs = std::filesystem;
using Words = std::vector<std::string>;

struct GenerationsRig {
  GenerationsRig() {
    REQUIRE(old.Publish(keys).Count(Outcome::kStored) == 4);
    daemon.Flush();
  }

  Admin admin() const { return Must(Admin::Connect(daemon.runtime_dir())); }

  // Deletes these of its directories in between.
  void Crash(const Words& flags, const Words& lost = {}) {
    daemon.Stop(SIGKILL);
    for (const std::string& name : lost) fs::remove_all(daemon.dir / name);
    daemon.Start(flags);
    REQUIRE(Eventually([&] { return old.client.CheckDaemon().ok(); }));
  }

  uint32_t HitOfNewWorker() const {
    return TestWorker(daemon.runtime_dir(), KiB(4), 4).Restore(keys).valid_length;
  }

  void CheckOldWorkerIsRefused() {
    CHECK_THAT(old.Publish(keys).status, IsError(Code::kFailedPrecondition, "invalidated"));
    CHECK(HitOfNewWorker() == 0);
  }

  fs::path LedgerFile() const { return fs::directory_iterator(daemon.dir / "state")->path(); }

  const Words without_ssd = {"--ram", "2MiB"};
  const Words with_ssd = {"--ram", "2MiB", "--ssd", "8MiB"};
  const KeyChain keys = ChainNamed(1, 4);
  TestDaemon daemon{with_ssd};
  TestWorker old{daemon.runtime_dir(), KiB(4), 4};
};

TEST_CASE_METHOD(GenerationsRig,
                 "an invalidation holds while any one of its three places is left") {
  Must(admin().Invalidate("test"));
  Crash(with_ssd, GENERATE(Words{"ssd", "run"}, Words{"ssd", "state"}, Words{"state", "run"}));
  CheckOldWorkerIsRefused();
  Crash(without_ssd, {"ssd", "run"});
  CheckOldWorkerIsRefused();
}

TEST_CASE_METHOD(GenerationsRig, "what is invalidated or cleared while the SSD is off stays gone") {
  Crash(without_ssd);
  const bool invalidate = GENERATE(true, false);
  Must(invalidate ? admin().Invalidate("test") : admin().Clear(GENERATE("", "test")));
  Crash(with_ssd, {"run"});
  CHECK(HitOfNewWorker() == 0);
  CHECK(old.Publish(keys).status.ok() == !invalidate);
}

TEST_CASE_METHOD(GenerationsRig, "the counted generations of an older manifest are taken over") {
  daemon.Stop(SIGKILL);
  std::string counted;
  AppendBinary(counted, uint64_t{0});
  AppendBinary(counted, Sha256("test"));
  AppendBinary(counted, uint64_t{1});
  Manifest manifest = Must(ReadManifest(daemon.dir / "ssd")).value();
  manifest.generations = Generations::Decode(counted).value();
  Must(WriteManifest(daemon.dir / "ssd", manifest));
  daemon.Start();
  TestWorker(daemon.runtime_dir(), KiB(4), 4).Publish(keys);
  daemon.Flush();
  Crash(with_ssd, {"run"});
  CHECK(HitOfNewWorker() == 4);
  Crash(without_ssd, {"run"});
  CheckOldWorkerIsRefused();

  // A daemon that has never seen that manifest must still get past its generation.
  Crash(without_ssd, {"run", "state"});
  Must(admin().Invalidate("test"));
  Crash(with_ssd);
  CHECK(HitOfNewWorker() == 0);
}

TEST_CASE_METHOD(GenerationsRig,
                 "any number of models can be invalidated and no other is touched") {
  const Admin connected = admin();
  for (size_t i = 0; i < kMostModelsInManifest + 5; ++i)
    REQUIRE(connected.Invalidate("checkpoint " + std::to_string(i)).ok());
  Crash(with_ssd);
  CHECK(old.Restore(keys).valid_length == 4);
  Must(admin().Invalidate("test"));
  Crash(with_ssd, {"run"});
  CheckOldWorkerIsRefused();
}

TEST_CASE_METHOD(GenerationsRig, "a damaged ledger invalidates every model") {
  Crash(without_ssd);
  Must(admin().Invalidate("test"));
  daemon.Stop(SIGKILL);
  FlipByte(LedgerFile(), Bytes(20));
  fs::remove_all(daemon.runtime_dir());
  daemon.Start(with_ssd);
  REQUIRE(Eventually([&] { return old.client.CheckDaemon().ok(); }));
  CheckOldWorkerIsRefused();
  CHECK_THAT(daemon.process().err(), Catch::Contains("every model counts as invalidated"));
}

TEST_CASE_METHOD(GenerationsRig, "an invalidation is not acknowledged until the ledger has it") {
  WriteFile(daemon.dir / "state", "not a directory");
  CHECK_THAT(admin().Invalidate("test").status(),
             IsError(Code::kUnavailable, "a restart could bring it back", "--state-dir"));
  CheckOldWorkerIsRefused();
  // It is written as soon as it can be, and again once it has been deleted.
  for (int round = 0; round < 2; ++round) {
    fs::remove_all(daemon.dir / "state");
    REQUIRE(Eventually([&] {
      return fs::exists(daemon.dir / "state") && !fs::is_empty(daemon.dir / "state") &&
             !LedgerFile().has_extension();
    }));
  }
  Crash(without_ssd, {"run"});
  CheckOldWorkerIsRefused();
}

TEST_CASE_METHOD(GenerationsRig, "an unreadable ledger holds back the store and the old workers") {
  Must(admin().Invalidate("another model"));
  const fs::path ledger = LedgerFile();
  daemon.Stop(SIGKILL);
  fs::rename(ledger, daemon.dir / "saved");
  fs::create_symlink(ledger, ledger);
  fs::remove_all(daemon.runtime_dir());
  daemon.Start(with_ssd);
  CHECK(daemon.Status().ssd().state() == "out_of_service");
  CHECK(Eventually([&] {
    return IsError(Code::kUnavailable, "unknown whether").match(old.Publish(keys).status);
  }));
  fs::rename(daemon.dir / "saved", ledger);
  CHECK(Eventually([&] { return old.Restore(keys).valid_length == 4; }));
}

TEST_CASE_METHOD(GenerationsRig,
                 "a store heeds its former ledger under another runtime directory") {
  Crash(without_ssd);
  Must(admin().Invalidate("test"));
  const auto other = Must(bench::DaemonProcess::Start(
      daemon.dir / "other", {"--ram", "2MiB", "--state-dir", daemon.dir / "state", "--ssd-dir",
                             daemon.dir / "ssd", "--ssd", "8MiB"}));
  CHECK(Must(other.admin.Status()).ssd().state() != "out_of_service");
  CHECK(TestWorker(daemon.dir / "other", KiB(4), 4).Restore(keys).valid_length == 0);
}

TEST_CASE_METHOD(GenerationsRig, "two daemons that share a state directory keep apart") {
  const auto other = Must(bench::DaemonProcess::Start(
      daemon.dir / "other", {"--ram", "2MiB", "--state-dir", daemon.dir / "state"}));
  CHECK_FALSE(fs::exists(daemon.dir / "state"));
  Must(other.admin.Invalidate("test"));
  Crash(with_ssd);
  CHECK(old.Restore(keys).valid_length == 4);
}

}  // namespace
}  // namespace kvtier
