// Device regions through the real daemon, on a GPU or on the test device.
#include <algorithm>
#include <csignal>

#include "bench/harness/device_bytes.h"
#include "gpu/vmm.h"
#include "tests/gpu/device_worker.h"
#include "tests/support/checks.h"
#include "tests/support/raw_worker.h"
#include "tests/support/test_daemon.h"
#include "tests/support/test_worker.h"

namespace kvtier {
namespace {

std::vector<std::string> Engines() { return {"dma", "kernel", "staged", "host"}; }

// The offsets of a segment's bytes, for planes with at most one repeat.
std::vector<size_t> OffsetsOf(const Layout& layout, const std::vector<uint32_t>& blocks) {
  std::vector<size_t> offsets;
  for (const Plane& plane : layout.planes) {
    const Stride repeat = plane.repeats.empty() ? Stride{} : plane.repeats.front();
    for (const uint32_t block : blocks) {
      for (size_t i = 0; i < repeat.count * plane.run.count(); ++i) {
        offsets.push_back(
            (plane.offset + plane.block_stride * block + repeat.stride * (i / plane.run.count()))
                .count() +
            i % plane.run.count());
      }
    }
  }
  return offsets;
}

// Two layers of six blocks, with `page` bytes of K or of V in each.
std::map<std::string, Layout> Layouts(Bytes page) {
  return {
      {"split K and V",
       {6, {{0, {}, page, page, {{2, page * 6}}}, {0, page * 12, page, page, {{2, page * 6}}}}}},
      {"packed K and V, and MLA",
       {6, {{0, {}, page * 2, page * 2}, {0, page * 12, page * 2, page * 2}}}},
      {"block-major", {6, {{0, {}, page * 4, page * 4}}}},
      {"head-major",
       {6,
        {{0, {}, page / 2, page / 2, {{4, page * 3}}},
         {0, page * 12, page / 2, page / 2, {{4, page * 3}}}}}}};
}

TEST_CASE("every layout round-trips into other blocks and touches nothing else") {
  TestDaemon daemon({"--ram", "16MiB", "--gpu-copy", GENERATE(from_range(Engines()))});
  Client client({.runtime_dir = daemon.runtime_dir()});
  const Namespace space = Must(client.Open(TestWorker::Spec()));
  uint32_t name = 0;
  for (const bool vmm : {false, true}) {
    const gpu::Memory memory =
        Must(vmm ? gpu::AllocateChunks(Gpu(), 2) : gpu::Memory::Allocate(Gpu(), MiB(4)));
    for (const Bytes page : {KiB(32), Bytes(1002)}) {
      for (const auto& [description, layout] : Layouts(page)) {
        CAPTURE(vmm, page, description);
        // Sub-allocated, and across the boundary between two VMM chunks.
        const Bytes offset = memory.size / 2 - page * 7;
        const Region region = Must(client.Register(
            {Buffer::Device(gpu::PointerTo(memory.address + offset.count()), page * 24)}, layout));
        const KeyChain keys = ChainNamed(++name, 1);
        const std::vector<std::byte> source = Payload(description, memory.size);
        Upload(memory, source);
        REQUIRE(client.Publish(space, keys, {{0, 0, region, {.blocks = {4, 1, 2}}}})
                    .Wait()
                    .Count(Outcome::kStored) == 1);

        std::vector<std::byte> expected = Payload("guard", memory.size);
        Upload(memory, expected);
        const Lease lease = client.Acquire(space, keys);
        REQUIRE(client.Load(lease, {{0, 0, region, {.blocks = {0, 5, 3}}}}).Wait().valid_length ==
                1);
        const std::vector<size_t> from = OffsetsOf(layout, {4, 1, 2});
        const std::vector<size_t> to = OffsetsOf(layout, {0, 5, 3});
        std::vector<std::byte> segment(from.size());
        for (size_t i = 0; i < from.size(); ++i)
          segment[i] = expected[offset.count() + to[i]] = source[offset.count() + from[i]];
        CHECK((Download(memory) == expected));

        std::vector<std::byte> on_host(segment.size());
        const Target target{0, 0, on_host};
        Must(client.Restore(lease, {&target, 1}).status);
        CHECK((on_host == segment));
        Must(client.Unregister(region));
      }
    }
  }
}

TEST_CASE("a prefix larger than RAM goes from the device through the SSD and back after a crash") {
  TestDaemon daemon(
      {"--ram", "80MiB", "--ssd", "256MiB", "--gpu-copy", GENERATE("dma", "staged", "host")});
  // Segments of 12 MiB, so that one lies across two of the arena's pinned chunks.
  DeviceWorker worker(daemon.runtime_dir(), MiB(3), 9);
  REQUIRE(worker.Publish(1).Count(Outcome::kStored) == 9);
  daemon.Flush();
  daemon.Stop(SIGKILL);
  daemon.Start();
  CHECK(worker.Restore(1, {.layers = 2}).valid_length == 9);
  CHECK(worker.last_hit.PositionsIn(Tier::kSsd) == 9);
  CHECK(Eventually([&] {
    return daemon.Status().arena_pinned_bytes() == MiB(80).count() * daemon.Status().devices_size();
  }));
}

TEST_CASE("transfers wait for the worker's stream") {
  TestDaemon daemon({"--ram", "16MiB", "--gpu-copy", GENERATE("dma", "staged", "host")});
  DeviceWorker worker(daemon.runtime_dir(), KiB(16), 4);
  worker.Publish(9);  // So that nothing is slow for being first.
  const gpu::Memory late = Must(gpu::Memory::Allocate(Gpu(), worker.memory.size));
  const gpu::Stream stream = Must(gpu::Stream::Create(Gpu()));
  const gpu::Device::Scope scope(Gpu());
  const auto write_late = [&](uint32_t name) {
    Upload(late, worker.Content(name));
    gpu::Memory busy = KeepBusy(stream);
    Must(KVTIER_CUDA(MemcpyAsync, worker.memory.address, late.address, late.size.count(),
                     stream.handle));
    return busy;
  };

  const gpu::Memory before_publish = write_late(1);
  Must(worker.client
           .Publish(worker.space, worker.Keys(1), worker.Place(4), {.stream = stream.handle})
           .Wait()
           .status);
  const gpu::Memory before_load = write_late(2);
  Must(worker.client
           .Load(worker.client.Acquire(worker.space, worker.Keys(1)), worker.Place(4),
                 {.stream = stream.handle})
           .Wait()
           .status);
  CHECK((Download(worker.memory, Gpu(), stream.handle) == worker.Content(1)));
}

TEST_CASE("each layer of a load can be used as soon as it is signalled") {
  TestDaemon daemon({"--ram", "256MiB", "--gpu-copy", GENERATE(from_range(Engines()))});
  DeviceWorker worker(daemon.runtime_dir(), MiB(2), 8);
  worker.Publish(1);
  const gpu::Memory seen = Must(gpu::Memory::Allocate(Gpu(), worker.memory.size));
  const gpu::Stream compute = Must(gpu::Stream::Create(Gpu()));
  const gpu::Device::Scope scope(Gpu());
  for (const bool on_stream : {true, false}) {
    Upload(worker.memory, worker.Content(2));
    const PendingLoad load = worker.client.Load(worker.client.Acquire(worker.space, worker.Keys(1)),
                                                worker.Place(8), {.layers = DeviceWorker::kPlanes});
    for (uint32_t layer = 0; layer < DeviceWorker::kPlanes; ++layer) {
      REQUIRE((on_stream ? load.AwaitLayer(layer, compute.handle) : load.AwaitLayer(layer)));
      const uint64_t at = worker.layout.planes[layer].offset.count();
      Must(KVTIER_CUDA(MemcpyAsync, seen.address + at, worker.memory.address + at,
                       seen.size.count() / DeviceWorker::kPlanes, compute.handle));
    }
    CHECK((Download(seen, Gpu(), compute.handle) == worker.Content(1)));
    CHECK(load.Wait().valid_length == 8);
  }
}

TEST_CASE("the GPU tier serves repeated loads and can be viewed only if it is shared") {
  const bool shared = GENERATE(false, true);
  std::vector<std::string> flags = {
      "--ram",        "16MiB",      "--gpu",      "1MiB",
      "--gpu-device", Gpu().uuid(), "--gpu-copy", GENERATE("dma", "staged")};
  if (shared) flags.insert(flags.begin(), "--share-gpu-pool");
  TestDaemon daemon(flags);
  DeviceWorker worker(daemon.runtime_dir(), KiB(64), 6);
  for (const uint32_t name : {1, 2}) {
    worker.Publish(name);
    worker.Restore(name);
    REQUIRE(Eventually([&] {
      return worker.client.Probe(worker.space, worker.Keys(name)).hit.PositionsIn(Tier::kGpu) == 4;
    }));
    CHECK(worker.Restore(name).valid_length == 6);
  }
  const v1::TierStatus tier = TierIn(daemon.Status(), Tier::kGpu);
  CHECK(tier.read_bytes() == MiB(2).count());
  CHECK(tier.evictions() == 4);

  View view = worker.client.OpenGpuView(worker.client.Acquire(worker.space, worker.Keys(2)), 1);
  if (!shared) {
    CHECK_THAT(view.result().status, IsError(Code::kPermissionDenied, "--share-gpu-pool"));
    return;
  }
  REQUIRE(view.end_position() == 4);
  const std::vector<std::byte> first_plane =
      Download({gpu::AddressOf(view.segments().front().pieces.front().data()), KiB(64)});
  CHECK(std::equal(first_plane.begin(), first_plane.end(),
                   worker.Content(2).begin() + KiB(64).count()));
  CHECK(view.Close());
}

TEST_CASE("several workers on every GPU share segments") {
  TestDaemon daemon({"--ram", "16MiB", "--gpu", "4MiB"});
  std::deque<DeviceWorker> workers;
  for (const gpu::Device* device : Must(gpu::Device::All())) {
    for (int i = 0; i < 2; ++i) workers.emplace_back(daemon.runtime_dir(), KiB(16), 8, *device);
  }
  std::vector<PendingPublish> publishes;
  for (uint32_t name = 0; name < workers.size(); ++name) {
    DeviceWorker& worker = workers[name];
    Upload(worker.memory, worker.Content(name), worker.device);
    publishes.push_back(worker.client.Publish(worker.space, worker.Keys(name), worker.Place(8)));
  }
  for (const PendingPublish& publish : publishes)
    CHECK(publish.Wait().Count(Outcome::kStored) == 8);
  for (DeviceWorker& worker : workers) {
    for (uint32_t name = 0; name < workers.size(); ++name)
      CHECK(worker.Restore(name).valid_length == 8);
  }
  CHECK(daemon.Status().devices_size() == std::ssize(workers) / 2);
  CHECK(TierIn(daemon.Status(), Tier::kGpu).capacity_bytes() == MiB(2).count() * workers.size());
  for (DeviceWorker& worker : workers) {
    CHECK(Eventually([&] {
      return worker.client.Probe(worker.space, worker.Keys(0)).hit.PositionsIn(Tier::kGpu) == 8;
    }));
  }
  TestWorker host(daemon.runtime_dir(), KiB(64), 8);
  const KeyChain keys = workers[0].Keys(0);
  CHECK(host.client.Probe(host.space, keys).hit == Hit{8, {{Tier::kRam, 8}}});
  CHECK(host.client.Probe(host.space, keys, {.devices = {Gpu().uuid()}}).hit ==
        Hit{8, {{Tier::kGpu, 8}}});
}

// Run as a process of its own by the next test.
TEST_CASE("load for ever", "[.]") {
  DeviceWorker worker(std::getenv("DAEMON_TO_LOAD_FROM"), MiB(8), 8);
  worker.Publish(1);
  while (
      worker.client
          .Load(worker.client.Acquire(worker.space, worker.Keys(1)), worker.Place(8), {.layers = 2})
          .Wait()
          .status.ok()) {
  }
  FAIL("the daemon stopped serving");
}

TEST_CASE("a worker that is killed in mid-load gets its device memory back and stalls nobody") {
  TestDaemon daemon({"--ram", "640MiB"});
  DeviceWorker survivor(daemon.runtime_dir(), KiB(32), 4);
  survivor.Publish(2);
  REQUIRE(Eventually([&] { return daemon.Status().arena_pinned_bytes() == MiB(640).count(); }));
  const Bytes free_before = Must(bench::FreeDeviceMemory(Gpu()));
  bench::Process victim =
      Must(bench::Process::Start({"/usr/bin/env", "DAEMON_TO_LOAD_FROM=" + daemon.runtime_dir(),
                                  bench::ProgramPath("kvtier-device-tests"), "load for ever"}));
  REQUIRE(Eventually([&] { return daemon.Status().requests() > 2; }));
  REQUIRE(Must(bench::FreeDeviceMemory(Gpu())) <= free_before - MiB(256));

  const Time killed = Clock::now();
  victim.Signal(SIGKILL);
  CHECK(Eventually([&] { return Must(bench::FreeDeviceMemory(Gpu())) + MiB(64) > free_before; }));
  fmt::print("A killed worker's device memory came back after {:.3f} s\n",
             Seconds(Clock::now() - killed));
  CHECK(survivor.Restore(2).valid_length == 4);
  CHECK(Eventually([&] { return daemon.Status().regions() == 1 && daemon.Status().loads() == 0; }));
}

TEST_CASE("memory that is not on one GPU or lies out of bounds is refused with the cause") {
  TestDaemon daemon({"--ram", "16MiB"});
  DeviceWorker worker(daemon.runtime_dir(), MiB(1), 1);
  const auto registering = [&](const std::vector<Buffer>& buffers) {
    return worker.client.Register(buffers).status();
  };
  const auto whole = [](const gpu::Memory& memory) {
    return Buffer::Device(gpu::PointerTo(memory.address), memory.size);
  };
  const SharedMemory host = Must(SharedMemory::Create(KiB(4)));
  CHECK_THAT(registering({Buffer::Device(host.bytes().data(), KiB(4))}),
             IsError(Code::kInvalidArgument, "buffers[0]", "memory"));
  CHECK_THAT(registering({Buffer::Device(gpu::PointerTo(worker.memory.address + 1), MiB(4))}),
             IsError(Code::kOutOfRange, "outside their allocation"));
  CHECK_THAT(registering({whole(worker.memory), host.buffer()}),
             IsError(Code::kInvalidArgument, "buffers[1]", "one GPU"));

  RawWorker raw(daemon.runtime_dir());
  v1::RegisterRequest request;
  v1::RegisterReply reply;
  v1::CudaIpc& ipc = *request.add_buffers()->mutable_cuda_ipc();
  ipc.set_device("GPU-0");
  CHECK_THAT(raw.Call("Register", request, reply),
             IsError(Code::kFailedPrecondition, "\"GPU-0\" is not among", Gpu().uuid()));
  ipc.set_device(Gpu().uuid());
  CHECK_THAT(raw.Call("Register", request, reply),
             IsError(Code::kInvalidArgument, "handle has 0 bytes"));
  ipc.set_handle(Must(gpu::IpcHandleOf(Gpu(), worker.memory.address)));
  ipc.set_size_bytes(MiB(4).count() + 1);
  CHECK_THAT(raw.Call("Register", request, reply),
             IsError(Code::kOutOfRange, "buffers[0]", "size_bytes"));

  worker.Publish(1);
  CHECK_THAT(worker.Restore(1, {.layers = 3}).status,
             IsError(Code::kInvalidArgument, "4 planes", "3 layers"));
  CHECK_THAT(RunProgram({"kvtierd", "--runtime-dir", daemon.dir / "other", "--metrics", "off",
                         "--ram", "1MiB", "--gpu", "100TiB"})
                 .err,
             Catch::Contains("--gpu 100 TiB cannot be had"));
}

TEST_CASE("a region whose memory has been unmapped is refused") {
  TestDaemon daemon({"--ram", "16MiB"});
  Client client({.runtime_dir = daemon.runtime_dir()});
  const Namespace space = Must(client.Open(TestWorker::Spec()));
  gpu::Memory memory = Must(gpu::AllocateChunks(Gpu(), 1));
  const Region region =
      Must(client.Register({Buffer::Device(gpu::PointerTo(memory.address), memory.size)}));
  memory = {};
  CHECK_THAT(
      client.Publish(space, ChainNamed(1, 1), {{0, 0, region, {.ranges = {{0, {}, KiB(4)}}}}})
          .Wait()
          .status,
      IsError(Code::kFailedPrecondition, "register it again"));
}

TEST_CASE("small pieces and memory that cannot be exported are staged, and status says why") {
  TestDaemon daemon({"--ram", "16MiB"});
  Client client({.runtime_dir = daemon.runtime_dir(), .worker_name = "engine\n"});
  const Namespace space = Must(client.Open(TestWorker::Spec()));
  const auto [piece, shareable, path, reason] =
      GENERATE(table<Bytes, bool, std::string, std::string>(
          {{KiB(32), true, "direct", "file descriptor"},
           {KiB(16), true, "staged", "pieces of 16 KiB"},
           {KiB(32), false, "staged", "cannot be exported"}}));
  const gpu::Memory memory = Must(gpu::AllocateChunks(Gpu(), 1, shareable));
  const Region region = Must(client.Register(
      {Buffer::Device(gpu::PointerTo(memory.address), memory.size)}, {2, {{0, {}, piece, piece}}}));
  Upload(memory, Payload("before", memory.size));
  const KeyChain keys = ChainNamed(1, 1);
  Must(client.Publish(space, keys, {{0, 0, region, {.blocks = {0}}}}).Wait().status);
  const Lease lease = client.Acquire(space, keys);
  CHECK(client.Load(lease, {{0, 0, region, {.blocks = {1}}}}).Wait().valid_length == 1);
  const std::vector<std::byte> bytes = Download(memory);
  CHECK(std::equal(bytes.begin(), bytes.begin() + piece.count(), bytes.begin() + piece.count()));
  CHECK_THAT(client.Load(lease, {{0, 0, region, {.blocks = {2}}}}).Wait().status,
             IsError(Code::kOutOfRange, "placements[0]", "block 2"));

  const v1::StatusReply status = daemon.Status();
  REQUIRE(status.gpu_paths_size() == 1);
  CHECK(status.gpu_paths(0).device() == Gpu().uuid());
  CHECK_THAT(status.gpu_paths(0).reason(), Catch::Contains(reason));
  CHECK_THAT(
      RunProgram({"kvtier", "status", "--runtime-dir", daemon.runtime_dir()}).out,
      Catch::Contains(R"(Worker "engine\n" on)") && Catch::Contains("the " + path + " path"));
  Must(client.Unregister(region));
  CHECK(daemon.Status().regions() == 0);
}

// These loads write the same bytes to the same blocks at once. ThreadSanitizer keeps a list of each
// such address, though it reports none, and searching that list makes the loads time out.
#ifndef __SANITIZE_THREAD__
TEST_CASE("staged transfers of many threads take turns with a few areas") {
  TestDaemon daemon({"--ram", "256MiB", "--gpu-copy", GENERATE("staged", "host")});
  // Four batches, one more than there are areas.
  DeviceWorker worker(daemon.runtime_dir(), KiB(4100), 4);
  Upload(worker.memory, worker.Content(1));
  std::vector<PendingPublish> publishes;
  for (const uint32_t name : {1, 2, 3})
    publishes.push_back(worker.client.Publish(worker.space, worker.Keys(name), worker.Place(4)));
  for (const PendingPublish& publish : publishes)
    CHECK(publish.Wait().Count(Outcome::kStored) == 4);
  Upload(worker.memory, worker.Content(2));
  std::vector<PendingLoad> loads;
  for (const uint32_t name : {1, 2, 3, 1}) {
    loads.push_back(worker.client.Load(worker.client.Acquire(worker.space, worker.Keys(name)),
                                       worker.Place(4)));
  }
  for (const PendingLoad& load : loads) CHECK(load.Wait().valid_length == 4);
  CHECK((Download(worker.memory) == worker.Content(1)));
  CHECK(daemon.Status().regions() <= 6);
}
#endif

}  // namespace
}  // namespace kvtier
