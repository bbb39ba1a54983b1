// The whole daemon on several directories, some of which come and go.
#include <filesystem>

#include "tests/support/checks.h"
#include "tests/support/test_daemon.h"
#include "tests/support/test_worker.h"

namespace kvtier {
namespace {

namespace fs = std::filesystem;

constexpr Bytes kBudget = MiB(48);
constexpr uint32_t kLength = 4;

struct DisksRig : EmbeddedDaemon {
  DisksRig() : EmbeddedDaemon(MiB(4), kBudget) { Use({"a", "b", "c"}); }

  void Use(const std::vector<std::string>& names) {
    config.ssd.directories.clear();
    for (const std::string& name : names) config.ssd.directories.push_back(dir / name);
    Restart();
    worker.emplace(config.runtime_dir, KiB(128), kLength);
  }

  void Publish(uint32_t count) {
    for (; count > 0; --count) Must(worker->Publish(ChainNamed(prompts++, kLength)).status);
    Must(admin().Flush());
  }

  uint32_t WholePrompts() {
    uint32_t whole = 0;
    for (uint32_t name = 0; name < prompts; ++name)
      whole += worker->Restore(ChainNamed(name, kLength)).valid_length / kLength;
    return whole;
  }

  Bytes OnDisk() const {
    Bytes total;
    for (const std::string& directory : config.ssd.directories) total += DiskUsage(directory);
    return total;
  }

  std::optional<TestWorker> worker;
  uint32_t prompts = 0;
};

TEST_CASE_METHOD(DisksRig, "a disk that is replaced or left out costs its share and no more") {
  Publish(30);
  Use({"c", "b", "a"});
  CHECK(WholePrompts() == 30);
  Use({"a", "c"});
  CHECK(WholePrompts() == 20);
  Use({"a", "b", "c"});
  CHECK(WholePrompts() == 30);
  Use({"b", "c"});
  fs::remove_all(dir / "a");
  Use({"a", "b", "c"});
  CHECK(WholePrompts() == 20);
}

TEST_CASE_METHOD(DisksRig,
                 "a disk that is added to a full tier gets its share as new segments come") {
  Publish(120);
  const Bytes stored(TierIn(Status(), Tier::kSsd).used_bytes());
  REQUIRE(stored > kBudget * 7 / 8);
  Use({"a", "b", "c", "d"});
  // The new store's least share is 4 MiB, and the budget is still the same.
  CHECK(Bytes(TierIn(Status(), Tier::kSsd).used_bytes()) + MiB(4) >= stored);
  CHECK(Eventually([&] {
    Publish(1);
    REQUIRE(OnDisk() <= kBudget);
    return Bytes(Status().ssd().stores(3).used_bytes()) > kBudget / 5;
  }));
}

TEST_CASE_METHOD(DisksRig,
                 "a disk that is added beside uneven ones evicts nothing while there is room") {
  Use({"a"});
  Publish(70);
  Use({"a", "b", "c"});
  CHECK(WholePrompts() == 70);
  CHECK(OnDisk() <= kBudget);
}

TEST_CASE_METHOD(DisksRig,
                 "a disk that goes away leaves the others in service and comes back whole") {
  Publish(30);
  Use({"a", "b", "c"});
  fs::rename(dir / "b", dir / "away");
  fs::create_directory_symlink(dir / "unplugged/b", dir / "b");
  if (GENERATE(false, true)) {
    REQUIRE(Eventually(
        [&] { return Status().ssd().state() == "out_of_service" && admin().Flush().ok(); }));
    Use({"a", "b", "c"});
  }
  REQUIRE(
      Eventually([&] { return Status().ssd().stores(1).segments() == 0 && admin().Flush().ok(); }));
  const v1::SsdStatus ssd = Status().ssd();
  CHECK(ssd.stores(0).state() == "in_service");
  CHECK(ssd.stores(1).state() == "out_of_service");
  CHECK_THAT(ssd.state_reason(), Catch::Contains(dir / "b"));
  Publish(6);
  CHECK(WholePrompts() == 26);
  Must(admin().Invalidate("another model"));

  fs::create_directory(dir / "unplugged.new");
  fs::rename(dir / "away", dir / "unplugged.new/b");
  fs::rename(dir / "unplugged.new", dir / "unplugged");
  REQUIRE(Eventually([&] { return Status().ssd().state() == "in_service"; }));
  CHECK(WholePrompts() == 36);
}

TEST_CASE_METHOD(DisksRig, "a disk that missed an invalidation brings nothing old back") {
  Publish(30);
  Use({"a", "b"});
  Must(admin().Invalidate("test"));
  // Only the other stores' manifests know of it then.
  if (GENERATE(false, true)) {
    config.state_dir = dir / "other-state";
    config.runtime_dir = dir / "other-run";
  }
  Use({"c", "a", "b"});
  CHECK(WholePrompts() == 0);
}

}  // namespace
}  // namespace kvtier
