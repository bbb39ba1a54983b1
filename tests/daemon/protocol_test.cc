// The real daemon, spoken to without the client library.
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <csignal>

#include "base/limits.h"
#include "tests/support/checks.h"
#include "tests/support/raw_worker.h"
#include "tests/support/test_daemon.h"
#include "tests/support/test_worker.h"

namespace kvtier {
namespace {

struct ProtocolRig {
  v1::Placement PlacementAt(Bytes offset, Bytes size, uint32_t position = 0) const {
    v1::Placement placement;
    placement.set_position(position);
    placement.set_region(region);
    v1::Range& range = *placement.add_ranges();
    range.set_offset_bytes(offset.count());
    range.set_size_bytes(size.count());
    return placement;
  }

  // A good segment first, so that a refusal is seen to change nothing.
  v1::PublishRequest PublishOf(const v1::Placement& placement) const {
    v1::PublishRequest request;
    v1::PublishBegin& begin = *request.mutable_begin();
    begin.set_worker_token(raw.attached.worker_token());
    *begin.mutable_chain() = raw.ChainOf(keys);
    *begin.add_placements() = PlacementAt(Bytes(0), KiB(4), 1);
    *begin.add_placements() = placement;
    return request;
  }

  absl::Status Publish(const v1::Placement& placement) const {
    v1::PublishReply reply;
    return raw.Exchange("Publish", PublishOf(placement), reply);
  }

  v1::WriteRequest WriteOf(Bytes declared, Bytes sent) const {
    v1::WriteRequest request;
    request.mutable_begin()->set_worker_token(raw.attached.worker_token());
    *request.mutable_begin()->mutable_chain() = raw.ChainOf(keys);
    request.mutable_begin()->add_segments()->set_size_bytes(declared.count());
    request.set_data(std::string(sent.count(), 'x'));
    return request;
  }

  absl::Status Write(Bytes declared, Bytes sent) const {
    v1::PublishResult reply;
    return raw.Exchange("Write", WriteOf(declared, sent), reply);
  }

  v1::LoadRequest LoadOfWrittenSegment() const {
    Must(Write(KiB(4), KiB(4)));
    v1::AcquireRequest acquire;
    *acquire.mutable_chain() = raw.ChainOf(keys);
    v1::AcquireReply acquired;
    Must(raw.Call("Acquire", acquire, acquired));
    v1::LoadRequest load;
    load.set_lease(acquired.lease());
    *load.add_placements() = PlacementAt(Bytes(0), KiB(4));
    return load;
  }

  void CheckNothingIsStored() const {
    const v1::StatusReply status = daemon.Status();
    CHECK(TierIn(status, Tier::kRam).used_bytes() + status.holds() == 0);
  }

  TestDaemon daemon{{"--ram", "1MiB"}};
  RawWorker raw{daemon.runtime_dir()};
  const SharedMemory memory = Must(SharedMemory::Create(MiB(2)));
  const uint64_t region = Must(raw.Register(memory.buffer().fd));
  const KeyChain keys = ChainNamed(1, 2);
  v1::LoadReply loaded;
};

TEST_CASE_METHOD(ProtocolRig, "a bad publish names its field and stores nothing") {
  CHECK_THAT(Publish(PlacementAt(MiB(2) - Bytes(1), Bytes(2))),
             IsError(Code::kOutOfRange, "placements[1]", "ranges[0]", "outside"));
  CHECK_THAT(Publish(PlacementAt(Bytes(0), Bytes(0))),
             IsError(Code::kInvalidArgument, "placements[1]", "empty"));
  CHECK_THAT(Publish(PlacementAt(Bytes(0), MiB(1) + Bytes(1))),
             IsError(Code::kInvalidArgument, "placements[1]", "larger than the RAM tier"));
  CHECK_THAT(Publish(PlacementAt(Bytes(0), KiB(4), 2)),
             IsError(Code::kInvalidArgument, "placements[1]", "position is 2"));
  v1::Placement placement = PlacementAt(Bytes(0), KiB(4));
  placement.set_group(1);
  CHECK_THAT(Publish(placement), IsError(Code::kInvalidArgument, "placements[1]", "group is 1"));
  placement.set_region(Must(RawWorker(daemon.runtime_dir()).Register(memory.buffer().fd)));
  CHECK_THAT(Publish(placement), IsError(Code::kNotFound, "placements[1]", "region"));
  CheckNothingIsStored();
}

TEST_CASE_METHOD(ProtocolRig, "an inline write with the wrong number of bytes stores nothing") {
  CHECK_THAT(Write(Bytes(0), Bytes(0)), IsError(Code::kInvalidArgument, "segments[0]", "empty"));
  CHECK_THAT(Write(KiB(8), KiB(7)), IsError(Code::kInvalidArgument, "data ended after 7168"));
  CHECK_THAT(Write(KiB(8), KiB(9)), IsError(Code::kInvalidArgument, "data goes on"));
  CheckNothingIsStored();

  Must(Write(KiB(4), KiB(4)));
  v1::WriteRequest ends_in_duplicate = WriteOf(KiB(4), KiB(5));
  const KeyChain longer{std::string(32, 'p') + keys.packed};
  *ends_in_duplicate.mutable_begin()->mutable_chain() = raw.ChainOf(longer);
  v1::InlineSegment& duplicate = *ends_in_duplicate.mutable_begin()->add_segments();
  duplicate.set_position(1);
  duplicate.set_size_bytes(4096);
  v1::PublishResult reply;
  CHECK_THAT(raw.Exchange("Write", ends_in_duplicate, reply),
             IsError(Code::kInvalidArgument, "data ended after 5120"));
  CHECK(TierIn(daemon.Status(), Tier::kRam).segments() == 1);
}

TEST_CASE_METHOD(ProtocolRig, "a publish that is never confirmed or never completed is discarded") {
  const Time soon = Clock::now() + std::chrono::seconds(2);
  SECTION("the worker hangs up") { Must(Publish(PlacementAt(Bytes(0), KiB(4)))); }
  SECTION("the worker detaches in the middle of a write") {
    const auto stream = raw.Open("Write");
    stream->Write(WriteOf(KiB(8), KiB(4)));
    REQUIRE(Eventually([&] { return daemon.Status().holds() == 1; }));
    raw.Detach();
    CHECK(Eventually([&] { return daemon.Status().holds() == 0; }));
  }
  SECTION("the deadline passes") {
    const auto stream = raw.Open("Publish", soon);
    stream->Write(PublishOf(PlacementAt(Bytes(0), KiB(4))));
    v1::PublishReply reply;
    REQUIRE((stream->Read(reply) && reply.has_staged()));
    CHECK(Eventually([&] { return daemon.Status().holds() == 0; }));
  }
  CheckNothingIsStored();
}

TEST_CASE_METHOD(ProtocolRig, "only a memfd that cannot shrink can be registered") {
  CHECK_THAT(raw.Register(Must(CreateMemfd("unsealed", KiB(4))).get()).status(),
             IsError(Code::kInvalidArgument, "buffers[0]", "F_SEAL_SHRINK"));
  WriteFile(daemon.dir / "file", "bytes");
  CHECK_THAT(raw.Register(UniqueFd(open((daemon.dir / "file").c_str(), O_RDWR)).get()).status(),
             IsError(Code::kInvalidArgument, "buffers[0]", "memfd"));
  CHECK_THAT(raw.Register(-1).status(), IsError(Code::kInvalidArgument, "no descriptor"));
  CHECK(daemon.Status().regions() == 1);
}

TEST_CASE_METHOD(ProtocolRig,
                 "without a GPU a device region is refused with the reason and host regions work") {
  v1::RegisterRequest request;
  request.add_buffers()->mutable_cuda_ipc();
  v1::RegisterReply reply;
  CHECK_THAT(raw.Call("Register", request, reply),
             IsError(Code::kFailedPrecondition, "buffers[0]", "NVIDIA driver"));
  Must(raw.Call("Load", LoadOfWrittenSegment(), loaded));
}

TEST_CASE_METHOD(ProtocolRig, "a Register that its Unregister has overtaken maps nothing") {
  const SharedMemory late = Must(SharedMemory::Create(KiB(4)));
  v1::MemoryReply given;
  Must(raw.AskForMemory(v1::MEMORY_ACTION_GIVE_BUFFER, late.buffer().fd, given).status());
  v1::UnregisterRequest unregister;
  unregister.set_region(7);
  v1::UnregisterReply unregistered;
  CHECK(absl::IsNotFound(raw.Call("Unregister", unregister, unregistered)));

  v1::RegisterRequest request;
  request.set_region(7);
  request.add_buffers()->set_memfd(given.descriptor_id());
  v1::RegisterReply reply;
  CHECK_THAT(raw.Call("Register", request, reply), IsError(Code::kInvalidArgument, "unregistered"));
  CHECK(daemon.Status().regions() == 1);
}

TEST_CASE_METHOD(ProtocolRig,
                 "a transfer that names an IPC event or a flag out of range is refused") {
  v1::LoadRequest load = LoadOfWrittenSegment();
  load.mutable_after()->set_word(3);
  CHECK_THAT(raw.Call("Load", load, loaded), IsError(Code::kOutOfRange, "after.word is 3"));
  load.set_after_event(std::string(64, 'e'));
  CHECK_THAT(raw.Call("Load", load, loaded), IsError(Code::kInvalidArgument, "after_event"));
  v1::PublishRequest publish = PublishOf(PlacementAt(Bytes(0), KiB(4)));
  publish.mutable_begin()->set_after_event(std::string(64, 'e'));
  v1::PublishReply reply;
  CHECK_THAT(raw.Exchange("Publish", publish, reply),
             IsError(Code::kInvalidArgument, "after_event"));
}

TEST_CASE_METHOD(ProtocolRig, "a bad lookup names its field") {
  v1::AcquireRequest request;
  *request.mutable_chain() = raw.ChainOf(keys);
  const auto [change, code, words] =
      GENERATE(table<std::function<void(v1::AcquireRequest&)>, Code, std::string>(
          {{[](auto& bad) { bad.set_worker_token("guess"); }, Code::kUnauthenticated,
            "worker_token"},
           {[](auto& bad) { bad.mutable_chain()->set_namespace_id(std::string(32, 'n')); },
            Code::kNotFound, "namespace_id is unknown"},
           {[](auto& bad) { bad.mutable_chain()->set_key_bytes(0); }, Code::kInvalidArgument,
            "key_bytes is 0"},
           {[](auto& bad) { bad.mutable_chain()->set_key_bytes(33); }, Code::kInvalidArgument,
            "not a multiple"},
           {[](auto& bad) {
              bad.mutable_chain()->mutable_keys()->resize(32 * (kMaxKeysPerCall + 1));
            },
            Code::kInvalidArgument, "limit"},
           {[](auto& bad) { bad.set_have(3); }, Code::kInvalidArgument, "have is 3"},
           {[](auto& bad) { bad.set_lease_milliseconds(600001); }, Code::kInvalidArgument,
            "lease_milliseconds"}}));
  change(request);
  v1::AcquireReply reply;
  CHECK_THAT(raw.Call("Acquire", request, reply), IsError(code, words));
  CHECK(daemon.Status().requests() == 0);
}

TEST_CASE_METHOD(ProtocolRig, "a bad load names its field and writes nothing") {
  v1::LoadRequest load = LoadOfWrittenSegment();
  SECTION("unknown lease") {
    load.set_lease(load.lease() + 1);
    CHECK_THAT(raw.Call("Load", load, loaded), IsError(Code::kNotFound, "lease is unknown"));
  }
  SECTION("beyond the lease") {
    *load.add_placements() = PlacementAt(KiB(4), KiB(4), 1);
    CHECK_THAT(raw.Call("Load", load, loaded),
               IsError(Code::kOutOfRange, "placements[1]", "not in the lease"));
  }
  SECTION("another size") {
    *load.add_placements() = PlacementAt(KiB(4), KiB(8));
    CHECK_THAT(raw.Call("Load", load, loaded),
               IsError(Code::kInvalidArgument, "placements[1]", "8192", "4096"));
  }
  SECTION("unknown shard") {
    load.set_shard(1);
    CHECK_THAT(raw.Call("Load", load, loaded), IsError(Code::kInvalidArgument, "shard is 1"));
  }
  CHECK(memory.bytes()[0] == std::byte{0});
}

TEST_CASE_METHOD(ProtocolRig, "a cancel that overtakes its load still holds") {
  v1::LoadRequest load = LoadOfWrittenSegment();
  v1::CancelRequest cancel;
  v1::CancelReply cancelled;
  cancel.set_transfer_id(5);
  CHECK_THAT(raw.Call("Cancel", cancel, cancelled), IsError(Code::kFailedPrecondition, "boot_id"));
  cancel.set_boot_id(raw.attached.boot_id());
  Must(raw.Call("Cancel", cancel, cancelled));
  load.set_transfer_id(5);
  CHECK_THAT(raw.Call("Load", load, loaded), IsError(Code::kCancelled, "transfer_id 5"));
  CHECK(memory.bytes()[0] == std::byte{0});
  load.set_transfer_id(4);
  Must(raw.Call("Load", load, loaded));
  CHECK(memory.bytes()[0] == std::byte{'x'});
}

TEST_CASE_METHOD(ProtocolRig, "the end of Attach frees all that the worker held") {
  const v1::LoadRequest load = LoadOfWrittenSegment();
  const std::string maps = fmt::format("/proc/{}/maps", daemon.process().pid());
  REQUIRE_THAT(ReadFile(maps), Catch::Contains("kvtier-region"));
  raw.Detach();
  CHECK(Eventually([&] { return ReadFile(maps).find("kvtier-region") == std::string::npos; }));
  CHECK(daemon.Status().leases() + daemon.Status().workers() == 0);
  CHECK_THAT(raw.Call("Load", load, loaded), IsError(Code::kUnauthenticated, "worker_token"));
}

TEST_CASE_METHOD(ProtocolRig,
                 "a worker can read the arena only with a grant, and never change it") {
  v1::MemoryReply reply;
  CHECK_THAT(raw.AskForMemory(v1::MEMORY_ACTION_GET_ARENA, -1, reply).status(),
             IsError(Code::kPermissionDenied, "--arena-view"));
  v1::ViewReply viewed;
  CHECK_THAT(raw.Call("View", v1::ViewRequest(), viewed),
             IsError(Code::kPermissionDenied, "--arena-view"));

  daemon.Stop(SIGTERM);
  daemon.Start({"--ram", "1MiB", "--arena-view", "on"});
  const UniqueFd arena =
      Must(RawWorker(daemon.runtime_dir()).AskForMemory(v1::MEMORY_ACTION_GET_ARENA, -1, reply));
  const Mapping mapping = Must(Mapping::Create(arena.get(), MiB(1), Mapping::Access::kRead));
  CHECK_FALSE(Mapping::Create(arena.get(), MiB(1), Mapping::Access::kReadWrite).ok());
  CHECK(mprotect(mapping.data(), 4096, PROT_READ | PROT_WRITE) != 0);
  CHECK(write(arena.get(), "x", 1) < 0);
  CHECK(ftruncate(arena.get(), 0) != 0);
  CHECK(fallocate(arena.get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, 4096) != 0);
}

TEST_CASE_METHOD(
    ProtocolRig,
    "the sockets have their modes and the worker's one offers health and reflection but no Admin") {
  for (const auto& [name, mode] :
       {std::pair{"/cache.sock", 0660U}, {"/memory.sock", 0660U}, {"/admin.sock", 0600U}}) {
    struct stat info {};
    REQUIRE(stat((daemon.runtime_dir() + name).c_str(), &info) == 0);
    CHECK((info.st_mode & 0777) == mode);
  }
  // A message without fields keeps what it parses, so it can stand in for the standard services'
  // own.
  v1::FlushRequest request;
  v1::FlushRequest reply;
  CHECK(absl::IsUnimplemented(raw.Exchange("/kvtier.v1.Admin/Flush", request, reply)));
  Must(raw.Exchange("/grpc.health.v1.Health/Check", request, reply));
  CHECK(reply.SerializeAsString() == "\x08\x01");               // status: SERVING
  REQUIRE(request.ParseFromString("\x22\x0fkvtier.v1.Cache"));  // file_containing_symbol
  Must(raw.Exchange("/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo", request,
                    reply));
  CHECK_THAT(reply.SerializeAsString(), Catch::Contains("OpenNamespace"));
}

}  // namespace
}  // namespace kvtier
