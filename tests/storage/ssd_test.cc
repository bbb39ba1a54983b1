#include <filesystem>
#include <future>
#include <random>

#include "kvtier/keys.h"
#include "storage/ssd/checksum.h"
#include "storage/ssd/index.h"
#include "storage/ssd/ssd_store.h"
#include "tests/support/checks.h"
#include "tests/support/test_daemon.h"

namespace kvtier {
namespace {

namespace fs = std::filesystem;

TEST_CASE("a segment's checksum covers its store and its whole identity") {
  const std::vector<std::byte> page(kPageSize.count());
  const auto checksum = [&](std::string_view store, const SegmentIdentity& identity) {
    return SegmentChecksum(store, identity, page.data(), {{Bytes(0), kPageSize}});
  };
  const std::set<uint64_t> all = {
      checksum("a", {{}, 0, "k", 0, Bytes(9)}),  checksum("b", {{}, 0, "k", 0, Bytes(9)}),
      checksum("a", {{1}, 0, "k", 0, Bytes(9)}), checksum("a", {{}, 1, "k", 0, Bytes(9)}),
      checksum("a", {{}, 0, "l", 0, Bytes(9)}),  checksum("a", {{}, 0, "k", 1, Bytes(9)}),
      checksum("a", {{}, 0, "k", 0, Bytes(8)})};
  CHECK(all.size() == 7);
}

TEST_CASE("a manifest with any damaged byte reads as missing") {
  const auto dir = Must(bench::TempDir::Create());
  Manifest manifest{std::string(kStoreIdBytes, 'i'), {}, 1, 2};
  manifest.generations.Raise("model", kOneInvalidation, {});
  Must(WriteManifest(dir.path(), manifest));
  CHECK(Must(ReadManifest(dir.path())) == manifest);
  for (Bytes at; at < Bytes(fs::file_size(dir / "kvtier.manifest")); at += Bytes(1)) {
    FlipByte(dir / "kvtier.manifest", at);
    CHECK_FALSE(Must(ReadManifest(dir.path())));
    FlipByte(dir / "kvtier.manifest", at);
  }
}

TEST_CASE("a directory with a newer format or other files is refused untouched") {
  const auto dir = Must(bench::TempDir::Create());
  const auto [name, content, cause] = GENERATE(table<std::string, std::string, std::string>(
      {{"kvtier.manifest", WithChecksum(std::string("KVTIER\r\n\4\0\0\0", 12)), "format 4"},
       {"thesis.tex", "text", "thesis.tex"}}));
  WriteFile(dir / name, content);
  CHECK_THAT(Directory::Open(dir.path()).status(),
             IsError(Code::kFailedPrecondition, dir.path(), cause));
  CHECK(ReadFile(dir / name) == content);
  CHECK(std::distance(fs::directory_iterator(dir.path()), {}) == 1);
}

TEST_CASE(
    "no store is begun on a disk that is smaller than its share but one that is there opens") {
  const auto dir = Must(bench::TempDir::Create());
  CHECK_THAT(Directory::Open(dir / "a", GiB(1 << 20)).status(),
             IsError(Code::kUnavailable, "mounted"));
  CHECK_FALSE(fs::exists(dir / "a"));
  const std::string store_id = Must(Directory::Open(dir / "a")).manifest.store_id;
  CHECK(Must(Directory::Open(dir / "a", GiB(1 << 20))).manifest.store_id == store_id);
}

TEST_CASE("shares are as equal as their bounds allow and never exceed the total") {
  using Sizes = std::vector<Bytes>;
  const Sizes none(3), any(3, GiB(1));
  CHECK(ShareOut(MiB(90), none, any) == Sizes{MiB(30), MiB(30), MiB(30)});
  CHECK(ShareOut(MiB(90), {MiB(50), MiB(4), MiB(25)}, any) == Sizes{MiB(50), MiB(15), MiB(25)});
  CHECK(ShareOut(MiB(90), none, {MiB(50), MiB(4), MiB(45)}) == Sizes{MiB(43), MiB(4), MiB(43)});
}

TEST_CASE("the share that keeps a store's data and rows is enough and the least") {
  std::mt19937_64 random(1);
  for (int round = 0; round < 500; ++round) {
    const Bytes share = kSmallestShare + kPageSize * (random() >> (32 + random() % 32));
    const Bytes tier = share * (1 + random() % 64);
    const SsdBudget parts = SsdBudget::Divide(share, tier);
    CAPTURE(tier.count(), share.count());
    REQUIRE(parts.data + parts.index + parts.log + KiB(64) <= share);
    const Bytes least = ShareThatKeeps(parts.data, parts.records, tier);
    // Rounding lets the parts of a larger share be a page smaller.
    REQUIRE(least <= share + kPageSize * 4);
    REQUIRE(SsdBudget::Divide(least, tier).data >= parts.data);
    REQUIRE(SsdBudget::Divide(least, tier).records >= parts.records);
  }
}

TEST_CASE("a store that keeps most of a tier keeps most of the tier's rows") {
  const Bytes tier = GENERATE(MiB(64), GiB(8), GiB(1024));
  const Bytes rows = SsdBudget::Divide(tier).records;
  CHECK(SsdBudget::Divide(tier - kSmallestShare, tier).records > rows / 10 * 9);
}

TEST_CASE("an index keeps tenants, notes, uses and what was learned") {
  const auto dir = Must(bench::TempDir::Create());
  const SsdBudget budget = SsdBudget::Divide(MiB(64));
  const std::optional<std::string> tenant =
      GENERATE(as<std::optional<std::string>>(), std::nullopt, "", "team");
  const NamespaceRecord space{NamespaceRow{1}, {9}, 2, "model", {Tokens(16)}, tenant};
  SegmentRecord segment{SegmentRow{2},          space.row, "key", "", 0, Bytes(5), 7,
                        {{Bytes(0), kPageSize}}};
  segment.note = std::string("a\0note", 6);
  const std::string learned(32000, 'l');
  const Usage usage{UnixTime(1800000000123), 1 << 21};
  Must(Must(SsdIndex::Open(dir / "index", budget))
           ->Commit(std::vector<IndexChange>{space, segment, SetUsage{segment.row, usage},
                                             SetLearned{"old"}, SetLearned{learned},
                                             SetExtents{segment.row, {{MiB(1), kPageSize}}}}));
  segment.usage = usage;
  segment.extents = {{MiB(1), kPageSize}};
  size_t found = 0;
  Must(Must(SsdIndex::Open(dir / "index", budget))
           ->Recover({[&](const NamespaceRecord& record) { found += record == space ? 1 : 0; },
                      [&](const SegmentRecord& record) {
                        return (found += record == segment ? 1 : 0) > 0;
                      },
                      [&](std::string_view state) { found += state == learned ? 1 : 0; }}));
  CHECK(found == 3);
}

TEST_CASE("no store is begun where a listed disk is not mounted") {
  const auto dir = Must(bench::TempDir::Create());
  const std::string fstab = dir / "fstab";
  WriteFile(fstab, "UUID=1 / ext4 defaults 0 1\nproc /proc/ proc defaults 0 0\nUUID=2 " +
                       dir / "nvme" + " ext4 nofail 0 2\n");
  CHECK_THAT(CheckMounted(dir / "nvme/kv", fstab.c_str()),
             IsError(Code::kUnavailable, dir / "nvme", "not mounted"));
  Must(CheckMounted(dir / "nvme2/kv", fstab.c_str()));
  Must(CheckMounted("/proc/kv", fstab.c_str()));
  Must(Directory::Open(dir / "nvme/kv"));
  Must(CheckMounted(dir / "nvme/kv", fstab.c_str()));
}

TEST_CASE("an index that is charged by its costs stays within its budget under random churn") {
  const auto dir = Must(bench::TempDir::Create());
  const SsdBudget budget = GENERATE(SsdBudget::Divide(MiB(16)), SsdBudget::Divide(MiB(4), MiB(32)),
                                    SsdBudget::Divide(MiB(4), GiB(1024)));
  const NamespaceRecord space{NamespaceRow{1},
                              {9},
                              2,
                              "model",
                              {Tokens(16), {{}, {HitRule::kTrailingWindow, 3, true}}, 2, 3}};
  std::map<SegmentRow, SegmentRecord> rows;
  {
    const auto index = Must(SsdIndex::Open(dir / "index", budget));
    Must(index->Recover({}));
    std::mt19937_64 random(1);
    std::vector<IndexChange> changes = {space};
    Bytes charged = IndexCost(space);
    for (int64_t row = 2; row < 30000; ++row) {
      const size_t key_bytes = 1 + random() % kMaxKeyBytes;
      const size_t extents = random() % 500 == 0 ? 400 : 1;
      const SegmentRecord record{SegmentRow{row},
                                 space.row,
                                 std::string(key_bytes, 'k'),
                                 std::string(key_bytes, 'p'),
                                 0,
                                 kPageSize * extents,
                                 random(),
                                 ExtentList(extents, {GiB(row), kPageSize}),
                                 false,
                                 {UnixTime(1800000000000), 1 << 21}};
      for (charged += IndexCost(key_bytes, extents); charged > budget.records;) {
        const auto victim = std::next(rows.begin(), random() % rows.size());
        charged -= IndexCost(victim->second.key.size(), victim->second.extents.size());
        changes.emplace_back(rows.extract(victim).key());
      }
      changes.emplace_back(rows[record.row] = record);
      if (row % 3000 != 2999) continue;
      for (auto& [id, used] : rows) {
        if (random() % 4 > 0)
          changes.emplace_back(SetUsage{id, used.usage = {UnixTime(row << 28), uint64_t{1} << 63}});
      }
      Must(index->Commit(std::exchange(changes, {})));
      REQUIRE(Bytes(fs::file_size(dir / "index")) <= budget.index);
      REQUIRE(Bytes(fs::file_size(dir / "index-wal")) <= budget.log);
    }
  }
  std::map<SegmentRow, SegmentRecord> recovered;
  Must(Must(SsdIndex::Open(dir / "index", budget))
           ->Recover({[&](const NamespaceRecord& record) { CHECK(record == space); },
                      [&](const SegmentRecord& record) {
                        return recovered.emplace(record.row, record).second;
                      }}));
  CHECK((recovered == rows));
}

struct SchedulerRig {
  SchedulerRig() {
    SsdConfig config;
    disk.InstallIn(config);
    backend = config.wrap_backend(MakePlainBackend());
    scheduler.emplace(*backend);
  }
  ~SchedulerRig() { backend.reset(); }

  std::future<absl::Status> Enqueue(IoOp op, Bytes offset, Bytes size) {
    std::promise<absl::Status> promise;
    auto future = promise.get_future();
    const IoPiece piece{file.get(), offset,
                        std::span(memory).subspan(offset.count(), size.count())};
    scheduler->Enqueue(op, {&piece, 1},
                       [promise = std::move(promise)](const IoResult& result) mutable {
                         promise.set_value(result.status);
                       });
    return future;
  }

  UniqueFd file = Must(CreateMemfd("data", MiB(1)));
  std::vector<std::byte> memory = std::vector<std::byte>(MiB(2).count());
  FaultyDisk disk;
  std::optional<IoScheduler> scheduler;
  std::unique_ptr<IoBackend> backend;
};

TEST_CASE_METHOD(SchedulerRig, "adjacent reads merge and writes make way for reads") {
  std::vector<std::future<absl::Status>> done;
  for (size_t page = 0; page < 8; ++page) {
    done.push_back(Enqueue(IoOp::kWrite, kPageSize * (20 + 2 * page), kPageSize));
    done.push_back(Enqueue(IoOp::kRead, kPageSize * page, kPageSize));
  }
  disk.Stall();
  scheduler->Dispatch();
  CHECK(disk.reads == 1);
  CHECK(disk.writes == 2);
  disk.Resume();
  for (auto& status : done) Must(status.get());
  CHECK(disk.writes == 8);
}

TEST_CASE_METHOD(SchedulerRig, "the calls in flight are limited in number and in bytes") {
  const auto [depth, expected] = GENERATE(std::pair(QueueDepth{3, MiB(1)}, size_t{3}),
                                          std::pair(QueueDepth{32, kPageSize * 5}, size_t{5}));
  scheduler->SetDepth(depth);
  std::vector<std::future<absl::Status>> done(8);
  for (size_t i = 0; i < done.size(); ++i)
    done[i] = Enqueue(IoOp::kRead, kPageSize * 2 * i, kPageSize);
  disk.Stall();
  scheduler->Dispatch();
  CHECK(disk.reads == expected);
  disk.Resume();
  for (auto& status : done) Must(status.get());
}

TEST_CASE_METHOD(SchedulerRig, "a transfer that only ever gets EAGAIN fails in the end") {
  disk.read_error = EAGAIN;
  auto read = Enqueue(IoOp::kRead, Bytes(0), kPageSize);
  scheduler->Dispatch();
  CHECK_THAT(read.get(), IsError(Code::kUnavailable, "cannot read"));
}

TEST_CASE_METHOD(SchedulerRig, "a read past the end of the file fails alone") {
  auto inside = Enqueue(IoOp::kRead, MiB(1) - kPageSize, kPageSize);
  auto outside = Enqueue(IoOp::kRead, MiB(1), kPageSize);
  scheduler->Dispatch();
  Must(inside.get());
  CHECK_THAT(outside.get(), IsError(Code::kDataLoss, "ends early"));
}

}  // namespace
}  // namespace kvtier
