// What only the test device can do on demand: stall and fail.
#include <csignal>
#include <filesystem>
#include <nlohmann/json.hpp>

#include "gpu/copy_engines.h"
#include "tests/gpu/device_worker.h"
#include "tests/support/checks.h"
#include "tests/support/test_daemon.h"
#include "tests/support/test_worker.h"

namespace kvtier {
namespace {

// Disturbs one process's device for as long as it lives.
class Disturbance {
 public:
  Disturbance(const char* kind, pid_t process)
      : path_(fmt::format("{}/{}-{}", std::getenv("TEST_DEVICE_DIR"), kind, process)) {
    WriteFile(path_, "");
  }
  ~Disturbance() { std::filesystem::remove(path_); }

 private:
  std::string path_;
};

TEST_CASE("a CUDA error fails the loads concerned and leaves RAM and SSD serving", "[.][faults]") {
  TestDaemon daemon({"--ram", "16MiB", "--ssd", "32MiB", "--gpu", "1MiB"});
  DeviceWorker worker(daemon.runtime_dir(), KiB(16), 4);
  TestWorker host(daemon.runtime_dir(), KiB(64), 4);
  worker.Publish(1);
  worker.Restore(1);
  REQUIRE(Eventually([&] {
    return worker.client.Probe(worker.space, worker.Keys(1)).hit.PositionsIn(Tier::kGpu) == 4;
  }));
  {
    const Disturbance fault("fail", daemon.process().pid());
    if (GENERATE(true, false)) {
      const PendingLoad load = worker.client.Load(
          worker.client.Acquire(worker.space, worker.Keys(1)), worker.Place(4), {.layers = 2});
      CHECK_FALSE(load.AwaitLayer(0));
      CHECK(load.Wait().shortfall == Shortfall::kDeviceError);
      CHECK(load.Wait().valid_length == 0);
      CHECK(load.BlocksAreFree());
    } else {
      CHECK_THAT(worker.Publish(2).status, IsError(Code::kInternal, "CUDA_ERROR_ILLEGAL_ADDRESS"));
    }
  }
  CHECK_THAT(daemon.Status().devices(0).error(), Catch::Contains("CUDA_ERROR_ILLEGAL_ADDRESS"));
  CHECK(worker.Restore(1).valid_length == 0);
  CHECK(worker.last_hit == Hit{4, {{Tier::kRam, 4}}});
  CHECK(daemon.Status().suffix_prefill_tokens() >= 4 * 16);
  CHECK(worker.client.Probe(worker.space, worker.Keys(2)).hit.length == 0);
  CHECK(host.Publish(ChainNamed(3, 4)).Count(Outcome::kStored) == 4);
  CHECK(host.Restore(ChainNamed(3, 4)).valid_length == 4);
  CHECK(daemon.Flush().ssd_segments() == 8);
  CHECK(daemon.Stop(SIGTERM) == 0);
}

TEST_CASE(
    "a load on a stalled device is signalled before it ends and keeps its blocks until it does",
    "[.][faults]") {
  TestDaemon daemon({"--ram", "16MiB"});
  DeviceWorker worker(daemon.runtime_dir(), KiB(16), 4);
  TestWorker host(daemon.runtime_dir(), KiB(64), 4);
  worker.Publish(1);
  const gpu::Stream compute = Must(gpu::Stream::Create(Gpu()));
  std::optional<Disturbance> stall(std::in_place, "stall", daemon.process().pid());
  PendingLoad load = worker.client.Load(worker.client.Acquire(worker.space, worker.Keys(1)),
                                        worker.Place(4), {.layers = 4});
  REQUIRE(load.AwaitLayer(3, compute.handle));
  const gpu::Event computed = Must(gpu::Event::Create(Gpu()));
  Must(computed.Record(compute.handle));
  load.Cancel();
  CHECK_FALSE(load.BlocksAreFree(std::chrono::milliseconds(200)));
  CHECK_FALSE(Must(computed.IsDone()));
  CHECK(host.Publish(ChainNamed(3, 4)).Count(Outcome::kStored) == 4);
  stall.reset();
  CHECK(load.BlocksAreFree(std::chrono::seconds(30)));
  Must(computed.Wait());
}

TEST_CASE("a gone worker's loads that are not on the stream yet are skipped and are no error",
          "[.][faults]") {
  TestDaemon daemon({"--ram", "16MiB"});
  DeviceWorker worker(daemon.runtime_dir(), KiB(16), 4);
  worker.Publish(1);
  const Lease lease = worker.client.Acquire(worker.space, worker.Keys(1));
  std::optional<Disturbance> stall(std::in_place, "stall", daemon.process().pid());
  std::vector<PendingLoad> loads;
  {
    Client gone({.runtime_dir = daemon.runtime_dir()});
    const Region region = Must(
        gone.Register({Buffer::Device(gpu::PointerTo(worker.memory.address), worker.memory.size)},
                      worker.layout));
    while (loads.size() < 10)
      loads.push_back(gone.Load(gone.Join(lease.token()), {{0, 0, region, {.blocks = {0}}}}));
    REQUIRE(Eventually([&] { return daemon.Status().loads() == 10; }));
  }
  REQUIRE(Eventually([&] { return daemon.process().err().find("detached") != std::string::npos; }));
  stall.reset();
  REQUIRE(Eventually([&] { return daemon.Status().loads() == 0; }));
  CHECK(TierIn(daemon.Status(), Tier::kRam).read_bytes() <= 3 * KiB(64).count());
  CHECK(daemon.Status().devices(0).error().empty());
}

TEST_CASE("a worker whose stream hangs holds up no other worker", "[.][faults]") {
  TestDaemon daemon({"--ram", "16MiB"});
  DeviceWorker hung(daemon.runtime_dir(), KiB(16), 4);
  DeviceWorker other(daemon.runtime_dir(), KiB(16), 4);
  const gpu::Stream stream = Must(gpu::Stream::Create(Gpu()));
  const gpu::Stream other_stream = Must(gpu::Stream::Create(Gpu()));
  // The daemon that records this event is stalled, so the stream that waits for it hangs.
  TestDaemon stalled({"--ram", "16MiB"});
  DeviceWorker waiter(stalled.runtime_dir(), KiB(16), 4);
  waiter.Publish(1);
  const Disturbance stall("stall", stalled.process().pid());
  const PendingLoad never = waiter.client.Load(waiter.client.Acquire(waiter.space, waiter.Keys(1)),
                                               waiter.Place(4), {.layers = 1});
  REQUIRE(never.AwaitLayer(0, stream.handle));

  const PendingPublish publish =
      hung.client.Publish(hung.space, hung.Keys(1), hung.Place(4), {.stream = stream.handle});
  CHECK(other.Publish(2, {.stream = other_stream.handle}).Count(Outcome::kStored) == 4);
  CHECK_FALSE(publish.Poll());
}

TEST_CASE("an arena that cannot be pinned still serves device regions", "[.][faults]") {
  TestDaemon daemon(
      {"--ram", "16MiB", "--gpu-copy", gpu::KernelImage() == nullptr ? "dma" : "kernel"});
  const Disturbance refusal("unpinnable", daemon.process().pid());
  DeviceWorker worker(daemon.runtime_dir(), KiB(16), 4);
  worker.Publish(1);
  CHECK(worker.Restore(1).valid_length == 4);
  CHECK(daemon.Status().arena_pinned_bytes() == 0);
}

TEST_CASE("the GPU benchmarks run and name their device", "[.][faults]") {
  const Ran ran = RunProgram({"kvtier-bench", "speed", "--only", "gpu", "--prefix", "32MiB",
                              "--weights", "1MiB", "--steps", "5", "--pairs", "1", "--json"});
  CAPTURE(ran.err);
  REQUIRE(ran.code == 0);
  const auto report = nlohmann::json::parse(ran.out);
  CHECK(report["gpu"] == "test device");
  CHECK(report["ratios"].size() == (gpu::KernelImage() == nullptr ? 4 : 15));
}

}  // namespace
}  // namespace kvtier
