// The real daemon, killed or stopped at random moments under load.
#include <atomic>
#include <csignal>
#include <filesystem>
#include <random>
#include <set>

#include "storage/ssd/index.h"
#include "tests/faults/soak.h"
#include "tests/support/checks.h"
#include "tests/support/test_daemon.h"
#include "tests/support/test_worker.h"

namespace kvtier {
namespace {

using namespace std::chrono_literals;
namespace fs = std::filesystem;

constexpr uint32_t kLength = 6;
constexpr Bytes kBudget = MiB(8);

// Reads a copy, so that the daemon finds its log as the kill left it.
std::vector<SegmentRecord> RowsOf(const std::string& dir) {
  const bench::TempDir copy = Must(bench::TempDir::Create());
  for (const char* name : {"kvtier.index", "kvtier.index-wal"})
    WriteFile(copy / name, ReadFile(dir + "/" + name));
  std::vector<SegmentRecord> rows;
  Must(Must(SsdIndex::Open(copy / "kvtier.index", SsdBudget::Divide(kBudget)))
           ->Recover({[](const NamespaceRecord&) {},
                      [&](const SegmentRecord& row) {
                        rows.push_back(row);
                        return true;
                      }}));
  return rows;
}

class KillRounds {
 public:
  // One round stores less than a third of what the SSD holds, so that what it flushed is not
  // evicted.
  void Load() {
    const uint32_t first = next_name_;
    next_name_ += 8;
    std::array<std::optional<TestWorker>, 2> workers;
    for (size_t i = 0; i < 2; ++i) workers[i].emplace(daemon_.runtime_dir(), SizeOf(i), kLength);
    for (size_t i = 0; i < 2; ++i) flushed_.push_back(first + i);
    for (const uint32_t name : flushed_)
      Must(workers[name % 2]->Publish(ChainNamed(name, kLength)).status);
    daemon_.Flush();

    std::atomic<bool> killed = false;
    std::vector<std::jthread> threads;
    for (uint32_t i = 0; i < 2; ++i) {
      threads.emplace_back([&, i] {
        for (uint32_t step = 0; !killed; ++step) {
          workers[i]->Publish(ChainNamed(first + 2 + i + step % 3 * 2, kLength),
                              static_cast<Path>(step % 3));
          workers[i]->Restore(ChainNamed(first + i + step % 4 * 2, kLength));
        }
      });
    }
    std::this_thread::sleep_for(
        std::chrono::microseconds(random_() % (random_() % 4 == 0 ? 130000 : 15000)));
    daemon_.Stop(SIGKILL);
    killed = true;
  }

  void Damage() {
    const std::string dir = daemon_.dir / "ssd";
    REQUIRE(DiskUsage(dir) <= kBudget);
    const unsigned roll = random_() % 40;
    if (roll < 14) return;
    const char* name = roll < 32   ? "kvtier.data"
                       : roll < 36 ? "kvtier.index"
                       : roll < 39 ? "kvtier.index-wal"
                                   : "kvtier.manifest";
    const std::string path = dir + "/" + name;
    const std::vector<SegmentRecord> rows = RowsOf(dir);
    const uint64_t size = fs::file_size(path);
    std::vector<Extent> harmed;
    if (size > 0 && random_() % 5 == 0) {
      harmed.push_back({Bytes(random_() % size), GiB(1)});
      fs::resize_file(path, harmed.back().offset.count());
      ++truncations;
    } else {
      for (int flip = 0; size > 0 && flip < 8; ++flip, ++flips)
        FlipByte(path, harmed.emplace_back(Extent{Bytes(random_() % size), Bytes(1)}).offset);
    }
    if (roll >= 32) return flushed_.clear();  // Any row may have gone with it.
    for (const SegmentRecord& row : rows) {
      for (const Extent& extent : row.extents) {
        for (const Extent& harm : harmed) {
          if (extent.offset < harm.end() && harm.offset < extent.end()) damaged_.insert(row.key);
        }
      }
    }
  }

  // TestWorker fails the test on a wrong byte.
  void Verify() {
    daemon_.Start();
    for (size_t i = 0; i < 2; ++i) {
      TestWorker worker(daemon_.runtime_dir(), SizeOf(i), kLength);
      for (uint32_t name = next_name_ - std::min(next_name_, 24U) + i; name < next_name_;
           name += 2) {
        const KeyChain chain = ChainNamed(name, kLength);
        const KeySpan keys = chain;
        const bool promised = std::ranges::count(flushed_, name) > 0;
        compared += worker.Restore(keys).valid_length;
        for (uint32_t position = 0; promised && position < kLength; ++position) {
          if (damaged_.contains(std::string(keys[position]))) continue;
          CAPTURE(name, position);
          const Lease lease =
              worker.client.Acquire(worker.space, keys.First(position + 1), {.have = position});
          REQUIRE(worker.Load(lease, keys).valid_length == position + 1);
          ++kept;
        }
      }
    }
    flushed_.clear();
    damaged_.clear();
  }

  size_t flips = 0;
  size_t truncations = 0;
  size_t compared = 0;
  size_t kept = 0;

 private:
  static Bytes SizeOf(size_t worker) { return worker == 0 ? KiB(20) : KiB(70) + Bytes(3); }

  TestDaemon daemon_{{"--ram", "1MiB", "--ssd", "8MiB"}};
  std::mt19937 random_{1};
  uint32_t next_name_ = 0;
  std::vector<uint32_t> flushed_;
  std::set<std::string> damaged_;
};

TEST_CASE(
    "kill -9 under load and damage between rounds give no wrong byte and lose only the damaged",
    "[soak]") {
  const int rounds = IsSoak() ? 1000 : 25;
  KillRounds run;
  for (int round = 0; round < rounds; ++round) {
    CAPTURE(round);
    run.Load();
    run.Damage();
    run.Verify();
  }
  CHECK(run.kept > rounds * size_t{6});
  ReportFigure(
      "kill -9: {} rounds, {} flipped bits, {} truncations; {} segments compared, {} flushed ones "
      "all found",
      rounds, run.flips, run.truncations, run.compared, run.kept);
}

TEST_CASE("a stopped and resumed daemon leaves alone the blocks that were handed back", "[soak]") {
  constexpr std::byte kReused{0x5a};
  const int rounds = IsSoak() ? 400 : 24;
  TestDaemon daemon({"--ram", "64MiB", "--arena-view", "off"});
  TestWorker worker(daemon.runtime_dir(), MiB(1), 8);
  TestWorker checker(daemon.runtime_dir(), MiB(1), 8);
  const KeyChain hot = ChainNamed(0, 8);
  std::mt19937 random(1);
  int cut_short = 0;
  for (int round = 1; round <= rounds; ++round) {
    CAPTURE(round);
    Must(worker.Publish(hot).status);
    const Lease lease = worker.client.Acquire(worker.space, hot);
    const KeyChain fresh = ChainNamed(round, 8);
    worker.Fill(fresh);
    const TransferOptions impatient{.timeout = 20ms};
    const std::chrono::microseconds delay(random() % 1500);
    if (round % 5 == 0) daemon.Freeze();  // However fast the machine, some must time out.
    std::jthread stopper([&, pid = daemon.process().pid()] {
      std::this_thread::sleep_for(delay);
      kill(pid, SIGSTOP);
      std::this_thread::sleep_for(45ms);
      kill(pid, SIGCONT);
    });
    absl::Status status;
    if (round % 4 == 0) {
      const PendingLoad load = worker.client.Load(lease, worker.Place(0, 8), impatient);
      status = load.Wait().status;
      REQUIRE(load.BlocksAreFree(30s));
    } else if (round % 4 == 1) {
      status = worker.Load(lease, hot, Path::kPrivate, impatient).status;
    } else {
      status =
          worker.client.Publish(worker.space, fresh, worker.Place(0, 8), impatient).Wait().status;
    }
    std::memset(worker.memory.bytes().data(), static_cast<int>(kReused),
                worker.memory.bytes().size());
    cut_short += status.ok() ? 0 : 1;
    stopper.join();
    REQUIRE(Eventually([&] { return daemon.Status().loads() + daemon.Status().holds() == 0; }));
    const std::span<std::byte> bytes = worker.memory.bytes();
    REQUIRE((bytes[0] == kReused &&
             std::memcmp(bytes.data(), bytes.data() + 1, bytes.size() - 1) == 0));
    checker.Restore(fresh);
  }
  CHECK(cut_short > 0);
  ReportFigure("SIGSTOP: {} rounds, of which {} ended by a timeout", rounds, cut_short);
}

}  // namespace
}  // namespace kvtier
