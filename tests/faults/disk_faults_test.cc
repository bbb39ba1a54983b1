// The whole daemon on a disk that loses power, or fails any one call.
#include <filesystem>

#include "tests/faults/soak.h"
#include "tests/faults/tapped_disk.h"
#include "tests/support/checks.h"
#include "tests/support/test_daemon.h"
#include "tests/support/test_worker.h"

namespace kvtier {
namespace {

namespace fs = std::filesystem;

constexpr uint32_t kLength = 4;
constexpr Bytes kSegment = KiB(160);

v1::PruneRequest PruneTo(Bytes size) {
  v1::PruneRequest request;
  request.set_to_bytes(size.count());
  return request;
}

// From `moment` on, until the next promise.
struct Promise {
  size_t moment;
  std::string manifest;
  std::vector<uint32_t> present;
  uint32_t gone_below = 0;
};

// Fills the SSD twice over, with a prune, a smaller budget and an invalidation on the way.
std::vector<Promise> RunWorkload(TappedDisk& disk, uint32_t chains) {
  EmbeddedDaemon daemon(MiB(2), MiB(5));
  disk.InstallIn(daemon.config.ssd);
  daemon.Restart();
  const auto manifest = [&] { return ReadFile(daemon.dir / "ssd/kvtier.manifest"); };
  std::vector<Promise> promises = {{0, manifest()}};
  for (uint32_t name = 0; name < chains; ++name) {
    TestWorker(daemon.config.runtime_dir, kSegment, kLength).Publish(ChainNamed(name, kLength));
    Must(daemon.admin().Flush());
    const uint32_t gone_below = promises.back().gone_below;
    promises.push_back({disk.now(), manifest(), {name}, gone_below});
    if (name > gone_below) promises.back().present.push_back(name - 1);
    if (name == 7) Must(daemon.admin().Prune(PruneTo(MiB(2))));
    if (v1::SetLimitsRequest limits; name == 10) {
      limits.set_ssd_bytes(MiB(4).count());
      Must(daemon.admin().SetLimits(limits));
    }
    if (name != 11) continue;
    promises.push_back({disk.now(), manifest()});
    Must(daemon.admin().Invalidate("test"));
    promises.push_back({disk.now(), manifest(), {}, name + 1});
  }
  return promises;
}

TEST_CASE("a power loss at any sync point damages nothing and loses nothing that was flushed",
          "[soak]") {
  constexpr uint32_t kChains = 14;
  TappedDisk disk;
  const std::vector<Promise> promises = RunWorkload(disk, kChains);
  const std::vector<size_t> moments = disk.SyncPoints();
  REQUIRE(moments.size() > 100);
  std::mt19937 random(1);
  size_t images = 0;
  for (size_t point = 0; point < moments.size() * (IsSoak() ? 4 : 1);
       point += IsSoak() ? 1 : 2, ++images) {
    const size_t moment = moments[point % moments.size()];
    CAPTURE(point, moment);
    const Promise& promise =
        *std::find_if(promises.rbegin(), promises.rend(),
                      [&](const Promise& made) { return made.moment <= moment; });
    EmbeddedDaemon after(MiB(2), MiB(5));
    fs::create_directory(after.dir / "ssd");
    WriteFile(after.dir / "ssd/kvtier.manifest", promise.manifest);
    for (const auto& [name, content] : disk.AfterPowerLoss(moment, random))
      WriteFile(after.dir / ("ssd/" + name), content);
    after.Restart();
    TestWorker worker(after.config.runtime_dir, kSegment, kLength);
    for (uint32_t name = 0; name < kChains; ++name) {
      CAPTURE(name);
      const LoadResult result = worker.Restore(ChainNamed(name, kLength));
      REQUIRE(result.shortfall == Shortfall::kNone);
      if (std::ranges::count(promise.present, name) > 0) REQUIRE(result.valid_length == kLength);
      if (name < promise.gone_below) REQUIRE(result.valid_length == 0);
    }
    REQUIRE(after.Status().ssd().damaged_segments() == 0);
  }
  ReportFigure("power loss: {} syncs, {} staged losses", moments.size() / 2, images);
}

// Returns how many calls there were.
size_t WorkThroughFault(size_t call, TappedDisk::Fault fault) {
  TappedDisk disk;
  disk.FailCall(call, fault);
  EmbeddedDaemon daemon(MiB(2), MiB(4));
  disk.InstallIn(daemon.config.ssd);
  const auto restart = [&] {
    if (!daemon.TryRestart().ok()) daemon.Restart();
    return std::make_unique<TestWorker>(daemon.config.runtime_dir, kSegment, kLength);
  };
  const auto store = [&](TestWorker& worker, uint32_t name) {
    REQUIRE(worker.Publish(ChainNamed(name, kLength)).Count(Outcome::kStored) == kLength);
    REQUIRE(worker.Restore(ChainNamed(name, kLength)).valid_length == kLength);
    REQUIRE(Eventually([&] { return daemon.admin().Flush().ok(); }));
  };
  const auto restore = [&](TestWorker& worker, uint32_t name) {
    REQUIRE(Eventually(
        [&] { return worker.Restore(ChainNamed(name, kLength)).valid_length == kLength; }));
    REQUIRE(daemon.Status().ssd().damaged_segments() == 0);
  };
  store(*restart(), 0);
  const std::unique_ptr<TestWorker> worker = restart();
  restore(*worker, 0);
  store(*worker, 1);
  REQUIRE(Eventually([&] { return daemon.admin().Prune(PruneTo(kSegment * kLength)).ok(); }));
  restore(*restart(), 1);
  REQUIRE(DiskUsage(daemon.dir / "ssd") <= MiB(4));
  return disk.calls();
}

TEST_CASE("a full disk or an error or a short transfer at any one call loses nothing", "[soak]") {
  using Fault = TappedDisk::Fault;
  const size_t stride = IsSoak() ? 1 : 13;
  size_t runs = 0;
  size_t first = 0;
  for (const Fault fault : {Fault::kNoSpace, Fault::kIoError, Fault::kShort}) {
    for (size_t call = (first += 4) % stride;; call += stride, ++runs) {
      CAPTURE(fault, call);
      if (WorkThroughFault(call, fault) <= call) break;
    }
  }
  CHECK(runs > 20);
  ReportFigure("I/O faults: {} runs, each failing another call", runs);
}

}  // namespace
}  // namespace kvtier
