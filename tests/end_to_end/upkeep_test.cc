// What an operator does to a running daemon.
#include <pty.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>

#include "absl/strings/escaping.h"
#include "tests/support/programs.h"
#include "tests/support/raw_worker.h"
#include "tests/support/test_worker.h"

namespace kvtier {
namespace {

using Catch::Contains;
using nlohmann::json;
namespace fs = std::filesystem;

constexpr Bytes kSegment = KiB(256);
constexpr uint64_t kChainBytes = MiB(1).count();

NamespaceSpec Model(const std::string& name) { return {.model = name, .shape = {Tokens(16)}}; }

TEST_CASE("the SSD shrinks although the tips of its chains are in RAM") {
  TestDaemon daemon({"--ram", "1MiB", "--ssd", "16MiB", "--policy", "lru"});
  TestWorker worker(daemon.runtime_dir(), kSegment, 40);
  const KeyChain keys = ChainNamed(1, 40);
  REQUIRE(worker.Publish(keys).Count(Outcome::kStored) == 40);
  daemon.Flush();
  const auto [command, flag] = GENERATE(std::pair("limits", "--ssd"), std::pair("prune", "--to"));
  RunForJson({"kvtier", "--runtime-dir", daemon.runtime_dir(), command, flag, "6MiB", "--yes"});
  CHECK(Bytes(TierIn(daemon.Status(), Tier::kSsd).used_bytes()) <= MiB(6));
  CHECK(worker.Restore(keys).valid_length >= 16);
}

struct UpkeepRig {
  UpkeepRig() {
    for (uint32_t name = 0; name < 12; ++name) worker.Publish(Chain(name));
    other.Publish(Chain(0));
    daemon.Flush();
  }

  static KeyChain Chain(uint32_t name) { return ChainNamed(name, 4); }
  std::vector<std::string> Line(std::vector<std::string> arguments) const {
    arguments.insert(arguments.begin(), {"kvtier", "--runtime-dir", daemon.runtime_dir()});
    return arguments;
  }
  json Run(std::vector<std::string> arguments) const {
    arguments.emplace_back("--yes");
    return RunForJson(Line(arguments));
  }
  Bytes Disk() const { return DiskUsage(daemon.dir / "ssd"); }
  void Crash() {
    daemon.Stop(SIGKILL);
    daemon.Start();
    REQUIRE(Eventually([&] {
      return other.client.Probe(other.space, Chain(0)).status.ok() &&
             daemon.Status().workers() == 2;
    }));
  }

  TestDaemon daemon{{"--ram", "4MiB", "--ssd", "32MiB"}};
  TestWorker worker{daemon.runtime_dir(), kSegment, 4};
  TestWorker other{daemon.runtime_dir(), kSegment, 4, Model("other")};
};

TEST_CASE_METHOD(UpkeepRig, "prune spares leases and pins and reports what the disk got back") {
  CHECK(Run({"prune"})["segments"] == 0);
  const Lease lease = worker.client.Acquire(worker.space, Chain(0));
  const std::string key = absl::BytesToHexString(Chain(1).packed.substr(32, 32));
  CHECK(Run({"pin", "--key", key})["segments"] == 2);
  const Bytes before = Disk();
  const json removal =
      GENERATE(true, false) ? Run({"prune", "--to", "0"}) : Run({"prune", "--idle-seconds", "0"});
  CHECK(removal["segments"] == 46);
  CHECK(removal["ssd_freed_bytes"] == (kSegment * 46).count());
  CHECK(removal["spared_bytes"] == (kSegment * 6).count());
  CHECK(removal["disk_freed_bytes"] == (before - Disk()).count());
  CHECK(Disk() < MiB(2));
  CHECK(worker.Load(lease, Chain(0)).valid_length == 4);
  Crash();
  CHECK(worker.Restore(Chain(1)).valid_length == 2);
  CHECK(worker.Restore(Chain(11)).valid_length == 0);
}

TEST_CASE_METHOD(UpkeepRig,
                 "clear lets workers go on and an old index cannot bring anything back") {
  const fs::path ssd = daemon.dir / "ssd";
  fs::copy(ssd, daemon.dir / "old");
  Lease lease = worker.client.Acquire(worker.space, Chain(0));
  CHECK(Run({"clear"})["spared_bytes"] == kChainBytes);
  CHECK(worker.Restore(Chain(0)).valid_length == 0);
  CHECK(worker.Load(lease, Chain(0)).valid_length == 4);
  lease.Release();
  CHECK(Eventually([&] { return TierIn(daemon.Status(), Tier::kSsd).segments() == 0; }));
  CHECK(worker.Publish(Chain(1)).Count(Outcome::kStored) == 4);

  daemon.Stop(SIGKILL);
  for (const char* name : {"kvtier.data", "kvtier.index", "kvtier.index-wal"})
    fs::copy(fs::path(daemon.dir / "old") / name, ssd / name, fs::copy_options::overwrite_existing);
  daemon.Start();
  CHECK(TierIn(daemon.Status(), Tier::kSsd).segments() == 0);
  CHECK(Eventually([&] { return worker.Publish(Chain(2)).Count(Outcome::kStored) == 4; }));
}

TEST_CASE_METHOD(UpkeepRig,
                 "invalidate fences a publish in flight and the old workers and outlasts a crash") {
  RawWorker raw(daemon.runtime_dir());
  v1::WriteRequest request;
  request.mutable_begin()->set_worker_token(raw.attached.worker_token());
  *request.mutable_begin()->mutable_chain() = raw.ChainOf(Chain(50));
  request.mutable_begin()->add_segments()->set_size_bytes(2);
  request.set_data("x");
  std::unique_ptr<client::Stream> write = raw.Open("Write");
  write->Write(request);
  REQUIRE(Eventually([&] { return daemon.Status().holds() == 1; }));

  Lease earlier = worker.client.Acquire(worker.space, Chain(3));
  CHECK(Run({"invalidate", "test"})["segments"] == 44);
  request.clear_begin();
  write->WriteLast(request);
  CHECK(Eventually([&] { return daemon.Status().holds() == 0; }));
  write.reset();
  raw.Detach();
  const auto refused = IsError(Code::kFailedPrecondition, "invalidated", "anew");
  CHECK_THAT(worker.Publish(Chain(1)).status, refused);
  CHECK_THAT(worker.Load(earlier, Chain(3)).status, refused);
  earlier.Release();
  const Namespace reopened = Must(worker.client.Open(TestWorker::Spec()));
  for (const uint32_t name : {0, 50})
    CHECK(worker.client.Probe(reopened, Chain(name)).hit.length == 0);

  Crash();
  CHECK_THAT(worker.Publish(Chain(1)).status, refused);
  Must(worker.client.Probe(reopened, Chain(0)).status);
  CHECK(TierIn(daemon.Status(), Tier::kSsd).segments() == 4);
  CHECK(other.Restore(Chain(0)).valid_length == 4);
}

TEST_CASE_METHOD(UpkeepRig, "a pin outlasts churn and a crash and is limited to half of the SSD") {
  CHECK(Run({"pin", "--model", "other"})["pinned_bytes"] == kChainBytes);
  Crash();
  const auto churn = [&](uint32_t from) {
    for (uint32_t name = from; name < from + 40; ++name) {
      worker.Publish(Chain(name));
      daemon.Flush();
    }
  };
  churn(100);
  CHECK(other.Restore(Chain(0)).valid_length == 4);
  CheckRefused(Line({"pin", "--model", "test"}), 1, "the limit is");
  CHECK(daemon.Status().pinned_bytes() == kChainBytes);
  CHECK(Run({"unpin"})["segments"] == 4);
  churn(200);
  CHECK(other.Restore(Chain(0)).valid_length == 0);
}

TEST_CASE_METHOD(UpkeepRig,
                 "every command works under traffic and the disk never passes the budget") {
  std::atomic<Bytes> budget = MiB(32);
  std::atomic<size_t> overruns = 0;
  std::atomic<size_t> failures = 0;
  std::atomic<uint32_t> requests = 0;
  const std::jthread watcher([&](const std::stop_token& stop) {
    for (; !stop.stop_requested(); std::this_thread::sleep_for(std::chrono::microseconds(500))) {
      const Bytes before = budget;
      const Bytes used = Disk();
      overruns += used > std::max(before, budget.load()) ? 1 : 0;
    }
  });
  const std::jthread traffic([&](const std::stop_token& stop) {
    for (; !stop.stop_requested(); ++requests) {
      failures += worker.Publish(Chain(requests)).status.ok() ? 0 : 1;
      failures +=
          worker.Restore(Chain(requests - requests % 7)).shortfall == Shortfall::kNone ? 0 : 1;
    }
  });
  const auto fill = [&] {
    REQUIRE(Eventually([&, until = requests + 30] {
      return requests > until &&
             Bytes(TierIn(daemon.Status(), Tier::kSsd).used_bytes()) > budget.load() * 2 / 3;
    }));
  };
  for (const uint64_t size : {12, 5, 48, 9}) {
    CAPTURE(size);
    budget = std::max(budget.load(), MiB(size));
    CHECK(Run({"limits", "--ssd", fmt::format("{}MiB", size)})["ssd_bytes"] == MiB(size).count());
    REQUIRE(Eventually([&] { return Disk() <= MiB(size); }));
    budget = MiB(size);
    fill();
    Run({"prune", "--to", "1MiB"});
    fill();
  }
  Run({"invalidate", "other"});
  Run({"clear"});
  fill();
  CHECK(overruns == 0);
  CHECK(failures == 0);
  CHECK(daemon.Status().ssd().damaged_segments() == 0);
}

TEST_CASE_METHOD(UpkeepRig,
                 "a smaller budget keeps the most recent whether it is set live or at a restart") {
  if (GENERATE(true, false)) {
    const json reply = Run({"limits", "--ssd", "5MiB"});
    CHECK(reply["removal"]["segments"] == 52 - TierIn(daemon.Status(), Tier::kSsd).segments());
    CHECK(reply["disk_bytes"] == Disk().count());
  }
  daemon.Stop(SIGKILL);
  daemon.Start({"--ram", "4MiB", "--ssd", "5MiB"});
  CHECK(Disk() <= MiB(5));
  for (const uint32_t name : {10, 11})
    CHECK(TestWorker(daemon.runtime_dir(), kSegment, 4).Restore(Chain(name)).valid_length == 4);
  CheckRefused(Line({"limits", "--ssd", "1MiB", "--yes"}), 1, "at least 4 MiB");
  CheckRefused(Line({"limits", "--ssd", "100000TiB"}), 1, "free");
}

TEST_CASE_METHOD(UpkeepRig, "a raised reserve makes the SSD read-only and status says why") {
  Run({"limits", "--min-free", "100000TiB"});
  CHECK(daemon.Status().ssd().state() == "read_only");
  CHECK_THAT(RunProgram(Line({"status"})).out,
             Contains("SSD is read-only") && Contains("--min-free"));
  CHECK(worker.Publish(Chain(50)).Count(Outcome::kStored) == 4);
  CheckRefused(Line({"pin", "--model", "test"}), 1, "takes no writes");
  CHECK(worker.Restore(Chain(0)).valid_length == 4);
  Run({"limits", "--min-free", "0"});
  CHECK(daemon.Status().ssd().state() == "in_service");
  CHECK(daemon.Flush().ssd_segments() >= 52);
}

TEST_CASE_METHOD(UpkeepRig, "a destructive command asks on a terminal and otherwise needs --yes") {
  for (const std::vector<std::string>& command : {std::vector<std::string>{"clear"},
                                                  {"prune"},
                                                  {"invalidate", "test"},
                                                  {"limits", "--ssd", "8MiB"}})
    CheckRefused(Line(command), 2, "--yes");
  CheckRefused(Line({"clear", "--model", "", "--yes"}), 2, "empty");
  for (const std::string answer : {"\n", "y\n"}) {
    CHECK(TierIn(daemon.Status(), Tier::kSsd).segments() == 52);
    std::array<int, 2> ends{};
    std::array<char, 64> terminal{};
    REQUIRE(openpty(ends.data(), &ends[1], terminal.data(), nullptr, nullptr) == 0);
    const UniqueFd keyboard(ends[0]);
    const UniqueFd screen(ends[1]);
    REQUIRE(write(keyboard.get(), answer.data(), answer.size()) > 0);
    const Ran ran =
        RunProgram({"/bin/sh", "-c", R"(exec "$0" clear --runtime-dir "$1" <"$2")",
                    bench::ProgramPath("kvtier"), daemon.runtime_dir(), terminal.data()});
    CHECK_THAT(ran.err, Contains("[y/N]"));
    CHECK(ran.code == (answer == "y\n" ? 0 : 1));
  }
  CHECK(TierIn(daemon.Status(), Tier::kSsd).segments() == 0);
}

TEST_CASE_METHOD(UpkeepRig, "a damaged index is set aside and counts against the budget") {
  const uint64_t capacity = TierIn(daemon.Status(), Tier::kSsd).capacity_bytes();
  daemon.Stop(SIGTERM);
  const std::string garbage(MiB(2).count(), 'x');
  WriteFile(daemon.dir / "ssd/kvtier.index", garbage);
  daemon.Start();
  CHECK(ReadFile(daemon.dir / "ssd/kvtier.index.damaged") == garbage);
  CHECK(TierIn(daemon.Status(), Tier::kSsd).capacity_bytes() == capacity - garbage.size());
  TestWorker fresh(daemon.runtime_dir(), kSegment, 4);
  for (uint32_t name = 0; name < 40; ++name) fresh.Publish(Chain(name));
  daemon.Flush();
  CHECK(Disk() <= MiB(32));
}

}  // namespace
}  // namespace kvtier
