// What the daemon takes from the machine: NUMA nodes, thread counts and queue depths.
#include <sched.h>
#include <sys/sysmacros.h>

#include <filesystem>
#include <future>
#include <random>

#include "storage/copy_threads.h"
#include "storage/ssd/queue_depth.h"
#include "tests/support/checks.h"
#include "tests/support/core_rig.h"
#include "tests/support/test_daemon.h"
#include "tests/support/test_worker.h"

namespace kvtier::daemon {
namespace {

// Both on the machine's first real node, the second with only the last of that node's CPUs.
std::vector<NumaNode> TwoPretendedNodes() {
  const NumaNode real = UsableNumaNodes().front();
  return {real, {real.id, {real.cpus.back()}}};
}

TEST_CASE("the arena's allocator keeps to the wanted node and fails only when all are full") {
  constexpr size_t kNodes = 3;
  const Bytes capacity = kPageSize * 100;
  const ArenaParts parts(capacity, kNodes);
  ArenaAllocator allocator(capacity, kNodes);
  ExtentAllocator taken(capacity);
  std::vector<ExtentList> live;
  std::mt19937 random(1);
  for (int step = 0; step < 3000; ++step) {
    if (!live.empty() && random() % 3 == 0) {
      std::swap(live[random() % live.size()], live.back());
      allocator.Free(live.back());
      taken.Free(live.back());
      live.pop_back();
    }
    const Bytes size = kPageSize * (1 + random() % (step % 10 == 0 ? 60 : 4));
    const NumaIndex node = random() % kNodes;
    const bool fits_there = allocator.free_on(node) >= size;
    const std::optional<ExtentList> extents = allocator.Allocate(size, node);
    REQUIRE(extents.has_value() == (taken.free() >= size));
    if (!extents) continue;
    REQUIRE((TotalSize(*extents) == size && taken.Reserve(*extents)));
    for (const Extent& extent : *extents)
      REQUIRE((!fits_there ||
               (extent.offset >= parts[node].offset && extent.end() <= parts[node].end())));
    live.push_back(*extents);
  }
}

struct TwoNodeRig : CoreRig {
  static constexpr uint64_t kRam = 256;

  static CacheConfig Config(uint64_t ssd) {
    CacheConfig config = Pages(kRam, ssd);
    config.numa_nodes = 2;
    return config;
  }
  static std::string Chain(size_t number) { return fmt::format("{:x}xx", 0x100 + number); }

  explicit TwoNodeRig(uint64_t ssd) : CoreRig(Config(ssd)) {}

  // Of the last segment in the chain.
  NumaIndex NodeOf(const std::string& chain) {
    const LeaseId lease = Acquire(chain).lease;
    const TransferId view = Must(StartView(chain, lease, {}));
    Settle();
    const Bytes offset = ResultOf<ViewReady>(view)->segments.back().extents.front().offset;
    cache().Release(kWorker, lease);
    return ArenaParts(kPageSize * kRam, 2).NodeAt(offset);
  }
};

TEST_CASE("a full cache still gives nearly every publish room on its worker's NUMA node") {
  TwoNodeRig rig(GENERATE(0, 4096));
  constexpr size_t kPublishes = 600;
  size_t near = 0;
  for (size_t number = 0; number < kPublishes; ++number) {
    const NumaIndex node = number % 2;
    rig.Publish(TwoNodeRig::Chain(number), {.site = {.numa_node = node}});
    near += rig.NodeOf(TwoNodeRig::Chain(number)) == node ? 1 : 0;
  }
  CHECK(near >= kPublishes * 95 / 100);
}

TEST_CASE("workers on one NUMA node can use nearly all of RAM") {
  TwoNodeRig rig(0);
  for (size_t number = 0; number < 200; ++number) {
    rig.Publish(TwoNodeRig::Chain(number), {.site = {.numa_node = 0}});
    if (number >= 100)
      REQUIRE(rig.cache().Status().used[Tier::kRam] >=
              kPageSize * (TwoNodeRig::kRam * 31 / 32 - 1));
  }
}

TEST_CASE("a load from the SSD reads into its worker's NUMA node") {
  TwoNodeRig rig(4096);
  rig.Publish("abc");
  rig.Crash();
  const NumaIndex node = GENERATE(0, 1);
  rig.numa_node = node;
  CHECK(rig.Restore("abc", {.numa_node = node}).valid_length == 3);
  CHECK(rig.NodeOf("abc") == node);
}

TEST_CASE("copy threads grow with the machine, and each NUMA node's keep to its CPUs") {
  CHECK(CopyThreadsFor(2) == 2);
  CHECK(CopyThreadsFor(64) == 20);
  const std::vector<NumaNode> nodes = TwoPretendedNodes();
  const std::unique_ptr<Arena> arena = Must(Arena::Create(MiB(9), nodes));
  CHECK(Eventually([&] { return arena->touched() == MiB(9); }));
  CopyThreads threads(*arena);
  std::promise<cpu_set_t> seen;
  std::promise<size_t> of_other_pool;
  ThreadPool other("other", 1);
  threads.Near({{MiB(4), kPageSize}}).Post([&] {
    cpu_set_t cpus{};
    sched_getaffinity(0, sizeof cpus, &cpus);
    seen.set_value(cpus);
    other.Post([&] { of_other_pool.set_value(UsableCpus()); });
  });
  const cpu_set_t cpus = seen.get_future().get();
  CHECK(CPU_COUNT(&cpus) == 1);
  CHECK(CPU_ISSET(nodes[1].cpus.front(), &cpus));
  CHECK(of_other_pool.get_future().get() == UsableCpus());
  threads.Join();
}

TEST_CASE(
    "a daemon on two NUMA nodes restores a prompt that spans both, from RAM and from the SSD") {
  EmbeddedDaemon daemon(MiB(8), MiB(64));
  daemon.config.numa_nodes = TwoPretendedNodes();
  const KeyChain chain = ChainNamed(1, 5);
  for (const Tier tier : {Tier::kRam, Tier::kSsd}) {
    daemon.Restart();
    TestWorker worker(daemon.config.runtime_dir, KiB(1300), chain.size());
    if (tier == Tier::kRam) Must(worker.Publish(chain).status);
    CHECK(worker.Restore(chain).valid_length == chain.size());
    CHECK(worker.last_hit.PositionsIn(tier) == chain.size());
  }
}

TEST_CASE("a store's queue depth comes from the drives beneath its file system") {
  namespace fs = std::filesystem;
  const bench::TempDir sys = Must(bench::TempDir::Create());
  const auto add = [&](const std::string& number, const std::string& device,
                       const std::string& file, const std::string& content) {
    const fs::path directory = sys / ("devices/" + device);
    fs::create_directories((directory / file).parent_path());
    WriteFile(directory / file, content);
    fs::create_directories(sys / "dev/block");
    fs::create_directory_symlink(directory, sys / ("dev/block/" + number));
  };
  add("8:0", "sda", "queue/nr_requests", "16\n");
  add("8:1", "sda/sda1", "partition", "1\n");
  add("259:0", "nvme0n1", "queue/nr_requests", "1023\n");
  add("9:0", "md0", "slaves/.keep", "");
  for (const char* member : {"sda/sda1", "nvme0n1"}) {
    fs::create_directory_symlink(
        fs::path(sys / "devices") / member,
        fs::path(sys / "devices/md0/slaves") / fs::path(member).filename());
  }
  fs::remove(sys / "devices/md0/slaves/.keep");
  CHECK(QueueDepthOf(makedev(8, 1), sys.path()) == QueueDepth{16, MiB(32)});
  CHECK(QueueDepthOf(makedev(259, 0), sys.path()) == QueueDepth{120, MiB(32)});
  CHECK(QueueDepthOf(makedev(9, 0), sys.path()) == QueueDepth{120, MiB(64)});
  CHECK(QueueDepthOf(makedev(0, 31), sys.path()) == QueueDepth());
}

}  // namespace
}  // namespace kvtier::daemon
