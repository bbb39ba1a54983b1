// What only the test device can do on demand: stall and fail.
#include <sys/socket.h>
#include <sys/un.h>

#include <csignal>
#include <filesystem>
#include <nlohmann/json.hpp>
#include <thread>

#include "bench/harness/device_bytes.h"
#include "gpu/flags.h"
#include "gpu/vmm.h"
#include "tests/gpu/device_worker.h"
#include "tests/support/checks.h"
#include "tests/support/scrape.h"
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
  TestDaemon daemon({"--ram", "16MiB", "--ssd", "32MiB", "--gpu", "1MiB", "--gpu-copy", "dma",
                     "--metrics", "127.0.0.1:0"});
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
  CHECK(HttpGet("http://" + daemon.Status().metrics_address() + "/healthz").code != 0);

  DeviceWorker newcomer(daemon.runtime_dir(), KiB(16), 4);
  CHECK(newcomer.Restore(1).valid_length == 4);
  CHECK(daemon.Stop(SIGTERM) == 1);
}

TEST_CASE("under systemd a sticky CUDA error ends the daemon with a failure, after its writes",
          "[.][faults]") {
  const bench::TempDir dir = Must(bench::TempDir::Create());
  const UniqueFd notify(socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  sockaddr_un address{.sun_family = AF_UNIX};
  (dir / "notify").copy(address.sun_path, sizeof address.sun_path - 1);
  REQUIRE(bind(notify.get(), reinterpret_cast<sockaddr*>(&address), sizeof address) == 0);
  const std::jthread reader([&](const std::stop_token& stop) {
    for (std::array<char, 512> unread{}; !stop.stop_requested();) {
      if (WaitReadable(notify.get(), Clock::now() + std::chrono::milliseconds(20)))
        recv(notify.get(), unread.data(), unread.size(), 0);
    }
  });
  setenv("NOTIFY_SOCKET", address.sun_path, 1);
  TestDaemon daemon({"--ram", "16MiB", "--ssd", "32MiB"});
  unsetenv("NOTIFY_SOCKET");
  DeviceWorker worker(daemon.runtime_dir(), KiB(32), 4);
  worker.Publish(1);
  {
    const Disturbance fault("fail", daemon.process().pid());
    CHECK(worker.Restore(1).shortfall == Shortfall::kDeviceError);
  }
  REQUIRE(Eventually([&] { return daemon.process().Poll().has_value(); }));
  CHECK(daemon.process().Poll() == 1);
  CHECK_THAT(daemon.process().err(), Catch::Contains("unusable until the daemon restarts"));
  daemon.Start();
  CHECK(Eventually([&] { return worker.Restore(1).valid_length == 4; }));
}

TEST_CASE("a stream that waits for a layer goes on when the load ends, however it ends",
          "[.][faults]") {
  TestDaemon daemon({"--ram", "16MiB"});
  DeviceWorker worker(daemon.runtime_dir(), KiB(32), 4);
  TestWorker host(daemon.runtime_dir(), KiB(64), 4);
  worker.Publish(1);
  const gpu::Stream compute = Must(gpu::Stream::Create(Gpu()));
  const std::string end = GENERATE("cancel", "deadline", "kill");
  std::optional<Disturbance> stall(std::in_place, "stall", daemon.process().pid());
  PendingLoad load = worker.client.Load(
      worker.client.Acquire(worker.space, worker.Keys(1)), worker.Place(4),
      {.timeout = std::chrono::seconds(end == "deadline" ? 4 : 600), .layers = 4});
  REQUIRE(load.AwaitLayer(3, compute.handle));
  const gpu::Event computed = Must(gpu::Event::After(Gpu(), compute.handle));
  CHECK(host.Publish(ChainNamed(3, 4)).Count(Outcome::kStored) == 4);
  const bool went_on = Must(computed.IsDone());
  CHECK((!went_on || load.Poll()));

  if (end == "cancel") load.Cancel();
  if (end == "deadline") daemon.Freeze();
  if (end == "kill") daemon.Stop(SIGKILL);
  Must(computed.Wait());
  CHECK_FALSE(load.Wait().status.ok());
  if (end != "kill") CHECK_FALSE(load.BlocksAreFree(std::chrono::milliseconds(200)));
  if (end == "deadline") daemon.Thaw();
  stall.reset();
  CHECK(load.BlocksAreFree(std::chrono::seconds(30)));
}

TEST_CASE("a stalled daemon cannot reach the blocks of a staged load", "[.][faults]") {
  TestDaemon daemon({"--ram", "16MiB", "--gpu-copy", GENERATE("staged", "host")});
  DeviceWorker worker(daemon.runtime_dir(), KiB(16), 4);
  worker.Publish(1);
  worker.Publish(2);
  const Lease lease = worker.client.Acquire(worker.space, worker.Keys(1));
  daemon.Freeze();
  for (int i = 0; i < 5; ++i) {
    const PendingLoad load =
        worker.client.Load(lease, worker.Place(4), {.timeout = std::chrono::milliseconds(50)});
    CHECK(absl::IsDeadlineExceeded(load.Wait().status));
    CHECK(load.BlocksAreFree());
  }
  daemon.Thaw();
  REQUIRE(Eventually([&] { return daemon.Status().loads() == 0; }));
  CHECK((Download(worker.memory) == worker.Content(2)));
  CHECK(worker.Restore(2).valid_length == 4);
}

TEST_CASE("where the daemon can have no device memory the client goes through the host by itself",
          "[.][faults]") {
  const auto [setting, reason] = GENERATE(
      table<std::string, std::string>({{"TEST_DEVICE_SWITCHES=wsl2", "cannot map"},
                                       {"TEST_DEVICE_SWITCHES=exclusive", "exclusive-process"},
                                       {"CUDA_VISIBLE_DEVICES=-1", "no usable GPU"},
                                       {"CUDA_VISIBLE_DEVICES=1", "is not among"}}));
  CAPTURE(setting);
  const bench::TempDir dir = Must(bench::TempDir::Create());
  const bench::Process daemon =
      StartProgram({"/usr/bin/env", setting, bench::ProgramPath("kvtierd"), "--runtime-dir",
                    dir / "run", "--ram", "16MiB", "--metrics", "off"});
  // Registered before the daemon is up, perhaps: the path is chosen when the two meet.
  DeviceWorker worker(dir / "run", KiB(32), 4);
  REQUIRE(Eventually([&] { return worker.client.CheckDaemon().ok(); }));
  CHECK(worker.Publish(1).Count(Outcome::kStored) == 4);
  CHECK(worker.Restore(1, {.layers = 2}).valid_length == 4);
  const v1::StatusReply status = Must(Must(Admin::Connect(dir / "run")).Status());
  REQUIRE(status.gpu_paths_size() == 1);
  CHECK(status.gpu_paths(0).path() == "host");
  CHECK_THAT(status.gpu_paths(0).reason(), Catch::Contains(reason));
  const std::string context =
      fmt::format("{}/context0-{}", std::getenv("TEST_DEVICE_DIR"), daemon.pid());
  CHECK(std::filesystem::exists(context) == setting.ends_with("wsl2"));
}

TEST_CASE("device memory that the daemon has refused is not kept allocated", "[.][faults]") {
  TestDaemon daemon({"--ram", "16MiB", "--gpu-copy", "host"});
  Client client({.runtime_dir = daemon.runtime_dir()});
  const Bytes before = Must(bench::FreeDeviceMemory(Gpu()));
  gpu::Memory memory = Must(gpu::AllocateChunks(Gpu(), 8));
  Must(client.Unregister(
      Must(client.Register({Buffer::Device(gpu::PointerTo(memory.address), memory.size)}))));
  memory = {};
  CHECK(Eventually([&] { return Must(bench::FreeDeviceMemory(Gpu())) >= before; }));
}

TEST_CASE("an abandoned staged publish never reads a region that has been unregistered",
          "[.][faults]") {
  TestDaemon daemon({"--ram", "16MiB"});
  DeviceWorker worker(daemon.runtime_dir(), KiB(16), 4);
  worker.Publish(1);
  const gpu::Stream stream = Must(gpu::Stream::Create(Gpu()));
  const std::unique_ptr<gpu::Flag> gate = Must(gpu::Flag::Borrow(Gpu(), 1));
  Must(gate->HoldBack(stream.handle, 1));
  gpu::Memory memory = Must(gpu::AllocateChunks(Gpu(), 1));
  const Region region =
      Must(worker.client.Register({Buffer::Device(gpu::PointerTo(memory.address), memory.size)},
                                  {2, {{0, {}, KiB(4), KiB(4)}}}));
  PendingPublish publish = worker.client.Publish(
      worker.space, ChainNamed(2, 1), {{0, 0, region, {.blocks = {0}}}}, {.stream = stream.handle});
  std::this_thread::sleep_for(std::chrono::milliseconds(50));
  gate->Raise(1);
  std::this_thread::sleep_for(std::chrono::microseconds(GENERATE(0, 500, 1500, 3000)));
  publish.Abandon();
  Must(worker.client.Unregister(region));
  memory = {};
  publish.Wait();
  CHECK(worker.Restore(1).valid_length == 4);  // A fault would have broken this process's context.
}

TEST_CASE("a worker with no device memory to spare, or none that it can pin, still stages",
          "[.][faults]") {
  TestDaemon daemon({"--ram", "16MiB"});
  const gpu::Memory memory = Must(gpu::Memory::Allocate(Gpu(), KiB(8)));
  const Disturbance full("full", getpid());
  std::optional<Disturbance> refusal;
  if (GENERATE(false, true)) refusal.emplace("unpinnable", getpid());
  Client client({.runtime_dir = daemon.runtime_dir()});
  const Namespace space = Must(client.Open(TestWorker::Spec()));
  const Region region =
      Must(client.Register({Buffer::Device(gpu::PointerTo(memory.address), memory.size)},
                           {2, {{0, {}, KiB(4), KiB(4)}}}));
  Upload(memory, Payload("before", memory.size));
  const KeyChain keys = ChainNamed(1, 1);
  Must(client.Publish(space, keys, {{0, 0, region, {.blocks = {0}}}}).Wait().status);
  Must(client.Load(client.Acquire(space, keys), {{0, 0, region, {.blocks = {1}}}}).Wait().status);
  const std::vector<std::byte> bytes = Download(memory);
  CHECK(std::equal(bytes.begin(), bytes.begin() + 4096, bytes.begin() + 4096));
  CHECK_THAT(daemon.Status().gpu_paths(0).reason(), Catch::Contains("OUT_OF_MEMORY"));
}

TEST_CASE("a load reads the SSD while it waits for the worker's stream", "[.][faults]") {
  // The lookup alone reads ahead a quarter of RAM.
  TestDaemon daemon({"--ram", "16MiB", "--ssd", "64MiB"});
  DeviceWorker worker(daemon.runtime_dir(), KiB(256), 12);
  worker.Publish(1);
  daemon.Flush();
  daemon.Stop(SIGKILL);
  daemon.Start();
  Upload(worker.memory, worker.Content(2));
  const gpu::Stream stream = Must(gpu::Stream::Create(Gpu()));
  const std::unique_ptr<gpu::Flag> gate = Must(gpu::Flag::Borrow(Gpu(), 1));
  Must(gate->HoldBack(stream.handle, 1));
  const PendingLoad load = worker.client.Load(worker.client.Acquire(worker.space, worker.Keys(1)),
                                              worker.Place(12), {.stream = stream.handle});
  CHECK(Eventually([&] { return TierIn(daemon.Status(), Tier::kRam).segments() == 12; }));
  CHECK((Download(worker.memory) == worker.Content(2)));
  gate->Raise(1);
  CHECK(load.Wait().valid_length == 12);
  CHECK((Download(worker.memory) == worker.Content(1)));
}

TEST_CASE("a gone worker's loads that are not on the stream yet are skipped and are no error",
          "[.][faults]") {
  TestDaemon daemon({"--ram", "16MiB", "--gpu-copy", "dma"});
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
  TestDaemon daemon({"--ram", "16MiB", "--gpu-copy", GENERATE("dma", "staged")});
  DeviceWorker hung(daemon.runtime_dir(), KiB(16), 4);
  DeviceWorker other(daemon.runtime_dir(), KiB(16), 4);
  const gpu::Stream stream = Must(gpu::Stream::Create(Gpu()));
  const gpu::Stream other_stream = Must(gpu::Stream::Create(Gpu()));
  const std::unique_ptr<gpu::Flag> never = Must(gpu::Flag::Borrow(Gpu(), 1));
  Must(never->HoldBack(stream.handle, 1));

  const PendingPublish publish =
      hung.client.Publish(hung.space, hung.Keys(1), hung.Place(4), {.stream = stream.handle});
  CHECK(other.Publish(2, {.stream = other_stream.handle}).Count(Outcome::kStored) == 4);
  CHECK_FALSE(publish.Poll());
}

TEST_CASE("an arena that cannot be pinned still serves, and is pinned once it can be",
          "[.][faults]") {
  TestDaemon daemon({"--ram", "16MiB", "--gpu-copy", GENERATE("dma", "kernel")});
  std::optional<Disturbance> refusal(std::in_place, "unpinnable", daemon.process().pid());
  DeviceWorker worker(daemon.runtime_dir(), KiB(16), 4);
  worker.Publish(1);
  CHECK(worker.Restore(1).valid_length == 4);
  CHECK(daemon.Status().arena_pinned_bytes() == 0);
  CHECK(Eventually([&] { return daemon.process().err().find("cannot pin") != std::string::npos; }));
  refusal.reset();
  CHECK(Eventually([&] { return daemon.Status().arena_pinned_bytes() == MiB(16).count(); }));
  CHECK(worker.Restore(1).valid_length == 4);
}

TEST_CASE("the GPU benchmarks run and name their device", "[.][faults]") {
  const Ran ran = RunProgram({"kvtier-bench", "speed", "--only", "gpu", "--prefix", "32MiB",
                              "--weights", "1MiB", "--steps", "5", "--pairs", "1", "--json"});
  CAPTURE(ran.err);
  REQUIRE(ran.code == 0);
  const auto report = nlohmann::json::parse(ran.out);
  CHECK(report["gpu"] == "test device");
  CHECK(report["ratios"].size() == 15);
}

}  // namespace
}  // namespace kvtier
