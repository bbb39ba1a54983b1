// The SSD tier outlives the real daemon's process.
#include <csignal>
#include <filesystem>
#include <future>

#include "tests/support/checks.h"
#include "tests/support/test_daemon.h"
#include "tests/support/test_worker.h"

namespace kvtier {
namespace {

TEST_CASE("after a flush and kill -9 the daemon serves everything that was on the SSD") {
  TestDaemon daemon({"--ram", "2MiB", "--ssd", "16MiB"});
  TestWorker worker(daemon.runtime_dir(), KiB(60) + Bytes(1), 10);
  constexpr uint32_t kChains = 60;
  for (uint32_t name = 0; name < kChains; ++name) Must(worker.Publish(ChainNamed(name, 10)).status);
  const uint64_t flushed = daemon.Flush().ssd_segments();
  REQUIRE(flushed > 150);
  REQUIRE(TierIn(daemon.Status(), Tier::kSsd).evictions() > 0);
  daemon.Stop(SIGKILL);
  daemon.Start();
  Must(worker.client.CheckDaemon());

  uint64_t served = 0;
  for (uint32_t name = 0; name < kChains; ++name)
    served += worker.Restore(ChainNamed(name, 10)).valid_length;
  CHECK(served == flushed);
  for (const auto& file : std::filesystem::directory_iterator(daemon.dir / "ssd"))
    CHECK(file.status().permissions() == std::filesystem::perms{0600});
}

TEST_CASE("SIGTERM finishes the writes and leaves no socket behind") {
  TestDaemon daemon({"--ram", "64MiB", "--ssd", "128MiB"});
  TestWorker worker(daemon.runtime_dir(), MiB(1), 30);
  const KeyChain keys = ChainNamed(1, 30);
  REQUIRE(worker.Publish(keys).Count(Outcome::kStored) == 30);
  CHECK(daemon.Stop(SIGTERM) == 0);
  CHECK_FALSE(std::filesystem::exists(daemon.runtime_dir() + "/cache.sock"));
  daemon.Start();
  CHECK(worker.Restore(keys).valid_length == 30);
}

TEST_CASE("kill -9 under load never leaves a damaged segment") {
  TestDaemon daemon({"--ram", "1MiB", "--ssd", "4MiB"});
  TestWorker writer(daemon.runtime_dir(), KiB(48), 6);
  TestWorker reader(daemon.runtime_dir(), KiB(48), 6);
  constexpr uint32_t kChains = 30;
  uint64_t served = 0;
  for (uint32_t round = 0; round < 8; ++round) {
    std::atomic<uint32_t> published = 0;
    std::jthread load([&](const std::stop_token& stop) {
      while (!stop.stop_requested()) writer.Publish(ChainNamed(++published % kChains, 6));
    });
    REQUIRE(Eventually([&] { return published > 25 + 7 * round; }));
    daemon.Stop(SIGKILL);
    load = {};
    daemon.Start();
    for (uint32_t name = 0; name < kChains; ++name)
      served += reader.Restore(ChainNamed(name, 6)).valid_length;
    CHECK(daemon.Status().ssd().damaged_segments() == 0);
  }
  CHECK(served > 0);
}

}  // namespace
}  // namespace kvtier
