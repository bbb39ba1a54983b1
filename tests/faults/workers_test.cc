// Workers that die, stop, trespass or come in crowds.
#include <sys/stat.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <latch>

#include "base/limits.h"
#include "kvtier/v1/admin.pb.h"
#include "tests/support/checks.h"
#include "tests/support/raw_worker.h"
#include "tests/support/scrape.h"
#include "tests/support/test_worker.h"

namespace kvtier {
namespace {

namespace fs = std::filesystem;

constexpr Bytes kSegment = KiB(64);
constexpr uint32_t kHalf = 8;  // Of the RAM tier, in segments.

// Run by the tests below, as a process of its own. At each step but the first it keeps all of RAM.
TEST_CASE("be a worker that waits at one step", "[.]") {
  const std::string dir = std::getenv("WORKER_DAEMON");
  const std::string step = std::getenv("WORKER_STEP");
  TestWorker worker(dir, kSegment, kHalf);
  const RawWorker raw(dir);
  v1::MemoryReply given;
  Must(raw.AskForMemory(v1::MEMORY_ACTION_GIVE_BUFFER, worker.memory.buffer().fd, given));
  const uint64_t region = Must(raw.Register(worker.memory.buffer().fd));
  std::vector<Lease> leases;
  std::vector<View> views;
  std::vector<std::unique_ptr<client::Stream>> streams;
  for (uint32_t name = 0; name < 2 && step != "registered"; ++name) {
    const KeyChain keys = ChainNamed(name, kHalf);
    if (step == "staged" || step == "forked") {
      v1::PublishRequest request;
      request.mutable_begin()->set_worker_token(raw.attached.worker_token());
      *request.mutable_begin()->mutable_chain() = raw.ChainOf(keys);
      for (uint32_t position = 0; position < kHalf; ++position) {
        v1::Placement& placement = *request.mutable_begin()->add_placements();
        placement.set_position(position);
        placement.set_region(region);
        placement.add_ranges()->set_size_bytes(kSegment.count());
      }
      v1::PublishReply staged;
      REQUIRE((streams.emplace_back(raw.Open("Publish"))->Write(request) &&
               streams.back()->Read(staged)));
    } else if (step == "writing") {
      v1::WriteRequest request;
      request.mutable_begin()->set_worker_token(raw.attached.worker_token());
      *request.mutable_begin()->mutable_chain() = raw.ChainOf(keys);
      request.mutable_begin()->add_segments()->set_size_bytes((kSegment * kHalf).count());
      request.set_data("only the start");
      REQUIRE(streams.emplace_back(raw.Open("Write"))->Write(request));
    } else {
      worker.Publish(keys);
      leases.push_back(worker.client.Acquire(worker.space, keys, {.lease_time = kMaxLeaseTime}));
      if (step == "viewing") views.push_back(worker.client.OpenView(leases.back(), 0));
    }
  }
  const pid_t child = step == "forked" ? fork() : -1;
  if (child == 0) {
    sleep(60);
    _exit(0);
  }
  fmt::print(stderr, "{} ready\n", child);
  while (true)
    step == "loading" ? void(worker.Load(leases.back(), ChainNamed(1, kHalf))) : void(pause());
}

struct WorkerRig {
  bench::Process StartWorker(const std::string& step) {
    bench::Process worker = StartProgram({"/usr/bin/env", "WORKER_DAEMON=" + daemon.runtime_dir(),
                                          "WORKER_STEP=" + step, bench::ProgramPath("kvtier-tests"),
                                          "be a worker that waits at one step"});
    REQUIRE(Eventually([&] { return worker.err().ends_with("ready\n"); }));
    if (step == "writing") REQUIRE(Eventually([&] { return daemon.Status().holds() == 2; }));
    return worker;
  }

  // Those that it could have from a worker.
  size_t Descriptors() {
    size_t count = 0;
    for (const auto& entry :
         fs::directory_iterator(fmt::format("/proc/{}/fd", daemon.process().pid()))) {
      std::error_code closed;
      const std::string target = fs::read_symlink(entry, closed);
      count += target.starts_with("/memfd:") || target.find("pidfd") != std::string::npos ? 1 : 0;
    }
    return count;
  }

  size_t Mappings() {
    const std::string maps = ReadFile(fmt::format("/proc/{}/maps", daemon.process().pid()));
    size_t count = 0;
    for (size_t at = 0; (at = maps.find("/memfd:", at + 1)) != std::string::npos;) ++count;
    return count;
  }

  TestDaemon daemon{{"--ram", "1MiB"}};
};

TEST_CASE_METHOD(WorkerRig, "a worker that is killed at any step leaves nothing behind") {
  const std::string step =
      GENERATE("registered", "leased", "viewing", "loading", "staged", "writing", "forked");
  CAPTURE(step);
  const size_t descriptors = Descriptors();
  const size_t mappings = Mappings();
  bench::Process worker = StartWorker(step);
  REQUIRE(Descriptors() > descriptors);
  REQUIRE(Mappings() > mappings);
  worker.Signal(SIGKILL);
  CHECK(Eventually([&] {
    const v1::StatusReply status = daemon.Status();
    return status.workers() + status.regions() + status.leases() + status.holds() +
                   status.loads() ==
               0 &&
           Descriptors() == descriptors && Mappings() == mappings;
  }));
  if (step == "forked") CHECK(kill(std::stoi(worker.err()), SIGKILL) == 0);
  CHECK(TestWorker(daemon.runtime_dir(), kSegment, 2 * kHalf)
            .Publish(ChainNamed(9, 2 * kHalf))
            .Count(Outcome::kStored) == 2 * kHalf);
}

TEST_CASE_METHOD(WorkerRig, "a worker that is stopped at any step cannot keep another from RAM") {
  const std::string step = GENERATE("viewing", "loading", "staged", "writing");
  CAPTURE(step);
  const bench::Process stopped = StartWorker(step);
  stopped.Signal(SIGSTOP);
  TestWorker other(daemon.runtime_dir(), kSegment, kHalf);
  const KeyChain keys = ChainNamed(9, kHalf);
  CHECK(Eventually([&] {
    return other.Publish(keys).status.ok() && other.Restore(keys).valid_length == kHalf;
  }));

  // Its two claims do not fall idle at the same instant, so ending the first may have been enough.
  // Asking for the other half of RAM too ends a second publish, but spares a second lease.
  const bool leased = step == "viewing" || step == "loading";
  Lease own_half = other.client.Acquire(other.space, keys);
  const size_t stored = other.Publish(ChainNamed(10, kHalf)).Count(Outcome::kStored);
  CHECK(stored == (leased ? 0 : kHalf));
  REQUIRE(own_half.Release());
  const v1::StatusReply status = daemon.Status();
  CHECK(status.leases() == (leased ? 1 : 0));
  CHECK(status.holds() == 0);
}

TEST_CASE("a worker reaches neither another's region nor Admin nor the files") {
  TestDaemon daemon({"--ram", "1MiB", "--ssd", "4MiB"});
  TestWorker owner(daemon.runtime_dir(), KiB(4), 1);
  const KeyChain keys = ChainNamed(1, 1);
  owner.Publish(keys);
  const RawWorker first(daemon.runtime_dir());
  const RawWorker second(daemon.runtime_dir());
  const Lease lease = owner.client.Acquire(owner.space, keys);
  v1::LoadRequest load;
  load.set_lease(lease.token().id);
  v1::Placement& placement = *load.add_placements();
  placement.set_region(Must(first.Register(owner.memory.buffer().fd)));
  placement.add_ranges()->set_size_bytes(KiB(4).count());
  v1::LoadReply loaded;
  CHECK_THAT(second.Call("Load", load, loaded), IsError(Code::kNotFound, "region is unknown"));
  v1::UnregisterRequest unregister;
  unregister.set_region(placement.region());
  v1::UnregisterReply unregistered;
  CHECK_THAT(second.Call("Unregister", unregister, unregistered), IsError(Code::kNotFound));
  Must(first.Call("Load", load, loaded));

  v1::Removal removal;
  CHECK_THAT(Must(client::Channel::Connect(daemon.runtime_dir() + "/cache.sock"))
                 .Call("/kvtier.v1.Admin/Clear", v1::ClearRequest(), removal, Time::max()),
             IsError(Code::kUnimplemented));
  daemon.Flush();
  CHECK(fs::status(daemon.runtime_dir() + "/admin.sock").permissions() == fs::perms{0600});
  for (const auto& file : fs::directory_iterator(daemon.dir / "ssd"))
    CHECK(file.status().permissions() == fs::perms{0600});
  CHECK(Must(daemon::LoadConfig({}, "")).metrics.starts_with("127.0.0.1:"));
}

// Runs `work` on a thread for each worker, all at once, and counts those for which it holds.
size_t CountAtOnce(const std::vector<std::unique_ptr<TestWorker>>& workers,
                   const std::function<bool(TestWorker&, uint32_t)>& work) {
  std::atomic<size_t> count = 0;
  std::latch start(std::ssize(workers));
  std::vector<std::jthread> threads;
  for (uint32_t i = 0; i < workers.size(); ++i) {
    threads.emplace_back([&, i] {
      start.arrive_and_wait();
      count += work(*workers[i], i) ? 1 : 0;
    });
  }
  threads.clear();
  return count;
}

std::vector<std::unique_ptr<TestWorker>> Crowd(const TestDaemon& daemon, size_t size,
                                               uint32_t blocks) {
  std::vector<std::unique_ptr<TestWorker>> workers(size);
  for (auto& worker : workers)
    worker = std::make_unique<TestWorker>(daemon.runtime_dir(), KiB(16), blocks);
  return workers;
}

uint32_t RestorePatiently(TestWorker& worker, KeySpan keys) {
  return worker
      .Load(worker.client.Acquire(worker.space, keys, {.timeout = std::chrono::minutes(1)}), keys)
      .valid_length;
}

TEST_CASE("256 workers publish and restore at once") {
  TestDaemon daemon({"--ram", "8MiB", "--ssd", "128MiB", "--policy", GENERATE("lru", "benefit"),
                     "--reproducible"});
  const auto workers = Crowd(daemon, 256, 4);
  const size_t hit = CountAtOnce(workers, [](TestWorker& worker, uint32_t number) {
    bool all = true;
    for (const uint32_t name : {number % 16, 100 + number % 64}) {
      const KeyChain keys = ChainNamed(name, 4);
      all = all && worker.Publish(keys).status.ok() &&
            Eventually([&] { return RestorePatiently(worker, keys) == 4; });
    }
    return all;
  });
  CHECK(hit == 256);
  CHECK(daemon.Status().workers() == 256);
}

TEST_CASE("100 identical requests cause one SSD write and one read") {
  TestDaemon daemon({"--ram", "8MiB", "--ssd", "8MiB", "--metrics", "127.0.0.1:0"});
  const KeyChain keys = ChainNamed(1, 1);
  CHECK(CountAtOnce(Crowd(daemon, 100, 1), [&](TestWorker& worker, uint32_t) {
          return worker.Publish(keys).Count(Outcome::kStored) == 1;
        }) == 1);
  daemon.Flush();
  CHECK(Scrape(daemon.Status()).Sum("file_operations_total", {"write"}) == 1);
  daemon.Stop(SIGKILL);
  daemon.Start();
  CHECK(CountAtOnce(Crowd(daemon, 100, 1), [&](TestWorker& worker, uint32_t) {
          return RestorePatiently(worker, keys) == 1;
        }) == 100);
  CHECK(Scrape(daemon.Status()).Sum("file_operations_total", {"read"}) == 1);
}

}  // namespace
}  // namespace kvtier
