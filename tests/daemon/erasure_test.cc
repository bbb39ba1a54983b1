// A tenant's clear, judged by searching the SSD's files.
#include <filesystem>
#include <future>

#include "tests/support/checks.h"
#include "tests/support/test_daemon.h"
#include "tests/support/test_worker.h"

namespace kvtier {
namespace {

constexpr const char* kDoomed = "the-doomed-tenant";
constexpr std::string_view kSecret = "what the doomed tenant stored";

// Each is something of the doomed tenant's: its KV, its keys or its name.
size_t TracesIn(const std::string& directory, const std::vector<KeyChain>& chains) {
  std::vector<std::string_view> traces = {kSecret, kDoomed};
  for (const KeySpan keys : chains) traces.push_back(keys[keys.size() - 1]);
  size_t found = 0;
  for (const auto& file : std::filesystem::directory_iterator(directory)) {
    const std::string bytes = ReadFile(file.path());
    for (const std::string_view trace : traces)
      found += memmem(bytes.data(), bytes.size(), trace.data(), trace.size()) != nullptr ? 1 : 0;
  }
  return found;
}

void StoreSecrets(TestWorker& worker, KeySpan keys) {
  const std::span<std::byte> all = worker.memory.bytes();
  for (size_t i = 0; i < all.size(); ++i)
    all[i] = static_cast<std::byte>(kSecret[i % kSecret.size()]);
  Must(worker.client.Publish(worker.space, keys, worker.Place(0, keys.size())).Wait().status);
}

TEST_CASE(
    "after a tenant's clear no file has its bytes, keys or name, and the others keep theirs") {
  EmbeddedDaemon daemon(KiB(512), MiB(6));
  daemon.disk.can_punch = GENERATE(true, false);
  daemon.Restart();
  const std::string& directory = daemon.config.ssd.directories[0];
  TestWorker doomed(daemon.config.runtime_dir, KiB(32), 8, TestWorker::Spec(kDoomed));
  // Its segments end early in their last page, and come to lie in RAM that the other has used.
  TestWorker other(daemon.config.runtime_dir, KiB(28) + Bytes(1), 8, TestWorker::Spec("other"));
  std::vector<KeyChain> chains;
  for (uint32_t name = 0; name < 30; ++name) {  // More than the SSD holds, so some are evicted.
    StoreSecrets(doomed, chains.emplace_back(ChainNamed(name, 8)));
    if (name % 10 == 9) Must(other.Publish(ChainNamed(100 + name, 8)).status);
  }
  Must(daemon.admin().Flush());
  const Lease held = doomed.client.Acquire(doomed.space, chains.back());
  REQUIRE(held.is_hit());
  REQUIRE(TracesIn(directory, chains) > 10);

  CHECK(Must(daemon.admin().Clear("", kDoomed)).segments() > 0);
  CHECK(TracesIn(directory, chains) == 0);
  CHECK(doomed.Load(held, chains.back()).valid_length == 0);
  CHECK(doomed.client.Acquire(doomed.space, chains.back()).miss().reason ==
        MissReason::kInvalidated);
  CHECK(doomed.Publish(chains[0]).Count(Outcome::kStored) == 8);

  daemon.Restart();
  TestWorker later(daemon.config.runtime_dir, other.segment, 8, TestWorker::Spec("other"));
  for (const uint32_t name : {109, 119, 129})
    CHECK(later.Restore(ChainNamed(name, 8)).valid_length == 8);
  TestWorker reborn(daemon.config.runtime_dir, KiB(32), 8, TestWorker::Spec(kDoomed));
  CHECK(reborn.Restore(chains[0]).valid_length == 8);
}

TEST_CASE("clears of several tenants at once all finish") {
  EmbeddedDaemon daemon(MiB(2), MiB(6));
  daemon.Restart();
  std::vector<std::future<absl::Status>> clears;
  const std::array<std::string, 3> tenants = {"a", "b", "c"};
  for (const std::string& tenant : tenants)
    Must(TestWorker(daemon.config.runtime_dir, KiB(32), 8, TestWorker::Spec(tenant))
             .Publish(ChainNamed(1, 8))
             .status);
  const Admin admin = daemon.admin();
  Must(admin.Flush());
  for (const std::string& tenant : tenants) {
    const uint64_t before = TierIn(daemon.Status(), Tier::kSsd).segments();
    clears.push_back(
        std::async(std::launch::async, [&] { return admin.Clear("", tenant).status(); }));
    REQUIRE(Eventually([&] { return TierIn(daemon.Status(), Tier::kSsd).segments() < before; }));
  }
  for (std::future<absl::Status>& clear : clears) Must(clear.get());
}

TEST_CASE("a store that was away during a tenant's clear erases the tenant when it is back") {
  EmbeddedDaemon daemon(MiB(1), MiB(6));
  daemon.Restart();
  const std::string directory = daemon.config.ssd.directories[0];
  const std::vector chains = {ChainNamed(1, 8)};
  {
    TestWorker doomed(daemon.config.runtime_dir, KiB(32), 8, TestWorker::Spec(kDoomed));
    StoreSecrets(doomed, chains[0]);
  }
  daemon.config.ssd.directories.clear();
  daemon.Restart();
  Must(daemon.admin().Clear("", kDoomed));
  REQUIRE(TracesIn(directory, chains) == 3);

  daemon.config.ssd.directories = {directory};
  daemon.Restart();
  CHECK(Eventually([&] { return std::filesystem::exists(directory + "/kvtier.manifest.erased"); }));
  CHECK(TracesIn(directory, chains) == 0);
}

}  // namespace
}  // namespace kvtier
