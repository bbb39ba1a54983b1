#include "storage/ssd/index.h"

#include <fcntl.h>
#include <unistd.h>

#include "absl/container/flat_hash_set.h"
#include "base/errors.h"
#include "base/overloaded.h"
#include "base/posix.h"
#include "storage/ssd/checksum.h"
#include "storage/ssd/index_rows.h"
#include "storage/ssd/manifest.h"

namespace kvtier {
namespace {

constexpr Bytes kFrameSize = kPageSize + Bytes(24);
// For the log's header, and for the inner and free-list pages that any transaction may change.
constexpr uint64_t kSpareFrames = 24;

constexpr uint64_t kFramesForAnyChange = 8;
constexpr int64_t kRowsSharingPages = 8;
// Set in the slot column of a pinned segment.
constexpr int64_t kPinnedBit = int64_t{1} << 16;
constexpr size_t kErasuresAtOnce = 4096;

// The exclusive lock spares the shared-memory file. With secure_delete, which Debian turns on,
// every freed page would be written once more.
constexpr const char* kSettings = R"sql(
  PRAGMA locking_mode = EXCLUSIVE;
  PRAGMA page_size = 4096;
  PRAGMA auto_vacuum = INCREMENTAL;
  PRAGMA journal_mode = WAL;
  PRAGMA synchronous = FULL;
  PRAGMA secure_delete = OFF;
  PRAGMA temp_store = MEMORY;
)sql";

// Each leads from the format of its position to the next. None rewrites a row.
constexpr std::array<const char*, kFormatVersion> kUpgrades = {R"sql(
  CREATE TABLE namespaces (id INTEGER PRIMARY KEY, record BLOB);
  CREATE TABLE segments (id INTEGER PRIMARY KEY, namespace INTEGER, key BLOB, parent BLOB,
                         slot INTEGER, size INTEGER, checksum INTEGER, extents BLOB);
)sql",
                                                               R"sql(
  ALTER TABLE namespaces ADD COLUMN tenant BLOB;
  ALTER TABLE segments ADD COLUMN last_use INTEGER;
  ALTER TABLE segments ADD COLUMN reuse INTEGER;
  ALTER TABLE segments ADD COLUMN note BLOB;
  CREATE TABLE learned (id INTEGER PRIMARY KEY, state BLOB);
)sql",
                                                               R"sql(
  ALTER TABLE namespaces ADD COLUMN fields BLOB;
)sql"};

std::string Sealed(const std::string& blob) { return blob.empty() ? "" : WithChecksum(blob); }

// These blobs are optional, and one that is damaged counts as missing.
std::optional<std::string> Unsealed(std::string_view blob) {
  return StripChecksum(blob) ? std::optional<std::string>(blob) : std::nullopt;
}

// New rows go to the table's end and share pages. Any other change can rebalance its page with two
// siblings and a new page, under their parent, and change the pages that map them.
// Rows that follow each other share pages, and so do their updates; `last_update` tracks that.
uint64_t MostFrames(const IndexChange& change, std::optional<SegmentRow>& last_update) {
  if (const auto* record = std::get_if<SegmentRecord>(&change)) {
    return 1 + (IndexCost(record->key.size(), record->extents.size()) / kWorstFill +
                Bytes(record->note.size())) /
                   kPageSize;
  }
  if (const auto* update = std::get_if<SetUsage>(&change)) {
    if (last_update && std::abs(static_cast<int64_t>(update->row) -
                                static_cast<int64_t>(*last_update)) < kRowsSharingPages)
      return 0;
    last_update = update->row;
  }
  if (const auto* update = std::get_if<SetNote>(&change))
    return kFramesForAnyChange + Bytes(update->note.size()) / kPageSize;
  const auto* learned = std::get_if<SetLearned>(&change);
  return kFramesForAnyChange +
         (learned == nullptr ? 0 : Bytes(learned->learned.size()) / kPageSize);
}

uint64_t FrameLimit(const SsdBudget& budget) { return budget.log / kFrameSize - kSpareFrames; }

int64_t SlotColumn(uint32_t slot, bool pinned) { return slot | (pinned ? kPinnedBit : 0); }

}  // namespace

SsdIndex::SsdIndex(Database database, const SsdBudget& budget)
    : database_(std::move(database)), frame_limit_(FrameLimit(budget)) {}

absl::StatusOr<std::unique_ptr<SsdIndex>> SsdIndex::Open(const std::filesystem::path& path,
                                                         const SsdBudget& budget) {
  // Created here for its mode, which SQLite gives to the log too.
  if (!UniqueFd(open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600)).valid()) {
    return SystemError(errno, "cannot open {}", path.string());
  }
  KVTIER_ASSIGN_OR_RETURN(Database database, Database::Open(std::filesystem::absolute(path)));
  std::unique_ptr<SsdIndex> index(new SsdIndex(std::move(database), budget));
  KVTIER_RETURN_IF_ERROR(index->SetUp());
  KVTIER_RETURN_IF_ERROR(index->database_.Execute(
      fmt::format("PRAGMA max_page_count = {}", budget.index / kPageSize)));
  return index;
}

absl::StatusOr<std::unique_ptr<SsdIndex>> SsdIndex::OpenOrSetAside(
    const std::filesystem::path& path, const SsdBudget& budget, std::string& warning) {
  absl::StatusOr<std::unique_ptr<SsdIndex>> index = Open(path, budget);
  // SQLite's check takes a failed read for damage.
  if (absl::IsDataLoss(index.status())) index = Open(path, budget);
  if (!absl::IsDataLoss(index.status())) return index;
  const std::string aside = path.string() + ".damaged";
  warning = fmt::format("starts empty: {}; it is set aside as {}", Message(index.status()), aside);
  std::remove((path.string() + "-wal").c_str());
  if (std::rename(path.c_str(), aside.c_str()) != 0)
    return SystemError(errno, "cannot set {} aside", path.string());
  return Open(path, budget);
}

absl::Status SsdIndex::SetUp() {
  KVTIER_RETURN_IF_ERROR(database_.Execute(kSettings));
  KVTIER_ASSIGN_OR_RETURN(const std::string verdict, database_.Query("PRAGMA quick_check(1)"));
  if (verdict != "ok") return absl::DataLossError("index: it fails SQLite's integrity check");
  KVTIER_ASSIGN_OR_RETURN(uint64_t version, Count("PRAGMA user_version"));
  if (version > kFormatVersion)
    return Error(Code::kDataLoss, "index: it has format {}, unlike its manifest", version);
  for (; version < kFormatVersion; ++version) {
    KVTIER_RETURN_IF_ERROR(database_.Execute(fmt::format(
        "BEGIN; {} PRAGMA user_version = {}; COMMIT", kUpgrades[version], version + 1)));
  }
  // A full disk has no room for a checkpoint, but can be read. The first commit then makes one.
  frames_ = frame_limit_;
  if (absl::Status status = Checkpoint("TRUNCATE"); !absl::IsResourceExhausted(status))
    KVTIER_RETURN_IF_ERROR(status);
  database_.ReportLogLength(&frames_);

  for (const auto& [statement, sql] : {
           std::pair{&insert_namespace_, "REPLACE INTO namespaces VALUES (?, ?, ?, ?)"},
           {&erase_namespace_, "DELETE FROM namespaces WHERE id = ?"},
           {&insert_segment_, "REPLACE INTO segments VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)"},
           {&erase_segment_, "DELETE FROM segments WHERE id = ?"},
           {&set_slot_, "UPDATE segments SET slot = ? WHERE id = ?"},
           {&set_parent_, "UPDATE segments SET parent = ? WHERE id = ?"},
           {&set_extents_, "UPDATE segments SET extents = ? WHERE id = ?"},
           {&set_note_, "UPDATE segments SET note = ? WHERE id = ?"},
           {&set_usage_, "UPDATE segments SET last_use = ?, reuse = ? WHERE id = ?"},
           {&set_learned_, "REPLACE INTO learned VALUES (1, ?)"},
       }) {
    KVTIER_ASSIGN_OR_RETURN(*statement, database_.Prepare(sql));
  }
  return absl::OkStatus();
}

absl::Status SsdIndex::Checkpoint(const char* mode) {
  KVTIER_RETURN_IF_ERROR(database_.Execute(fmt::format("PRAGMA wal_checkpoint({})", mode)));
  frames_ = 0;
  return absl::OkStatus();
}

absl::StatusOr<uint64_t> SsdIndex::Count(const char* pragma) {
  KVTIER_ASSIGN_OR_RETURN(const std::string count, database_.Query(pragma));
  return std::strtoull(count.c_str(), nullptr, 10);
}

absl::Status SsdIndex::Resize(const SsdBudget& budget, bool compact) {
  const uint64_t page_limit = budget.index / kPageSize;
  frame_limit_ = FrameLimit(budget);
  while (true) {
    KVTIER_RETURN_IF_ERROR(Checkpoint("TRUNCATE"));
    KVTIER_ASSIGN_OR_RETURN(const uint64_t pages, Count("PRAGMA page_count"));
    KVTIER_ASSIGN_OR_RETURN(const uint64_t free, Count("PRAGMA freelist_count"));
    if (free == 0 || (pages <= page_limit && !compact)) break;
    KVTIER_RETURN_IF_ERROR(database_.Execute(
        fmt::format("PRAGMA incremental_vacuum({})", frame_limit_ / kFramesForAnyChange)));
    KVTIER_ASSIGN_OR_RETURN(const uint64_t left, Count("PRAGMA page_count"));
    if (left >= pages) return absl::DataLossError("index: its free pages cannot be given back");
  }
  return database_.Execute(fmt::format("PRAGMA max_page_count = {}", page_limit));
}

absl::Status SsdIndex::CopyTo(const std::filesystem::path& path) {
  KVTIER_RETURN_IF_ERROR(Checkpoint("TRUNCATE"));
  const UniqueFd file(open(path.c_str(), O_RDWR | O_CREAT | O_TRUNC | O_CLOEXEC, 0600));
  if (!file.valid()) return SystemError(errno, "cannot create {}", path.string());
  KVTIER_ASSIGN_OR_RETURN(Statement copy, database_.Prepare("VACUUM INTO CAST(? AS TEXT)"));
  KVTIER_RETURN_IF_ERROR(copy.Run(std::filesystem::absolute(path).string()));
  return fsync(file.get()) == 0 ? absl::OkStatus()
                                : SystemError(errno, "cannot sync {}", path.string());
}

absl::Status SsdIndex::Recover(const RecordFilters& filters) {
  std::vector<SegmentRow> segments;
  std::vector<IndexChange> namespaces;
  KVTIER_RETURN_IF_ERROR(Scan(filters, segments, namespaces));
  for (std::span<const SegmentRow> left = segments; !left.empty();) {
    const auto some = left.first(std::min(left.size(), kErasuresAtOnce));
    KVTIER_RETURN_IF_ERROR(Commit(std::vector<IndexChange>(some.begin(), some.end())));
    left = left.subspan(some.size());
  }
  return Commit(namespaces);
}

absl::Status SsdIndex::Scan(const RecordFilters& filters,
                            std::vector<SegmentRow>& segments_to_erase,
                            std::vector<IndexChange>& namespaces_to_erase) {
  KVTIER_ASSIGN_OR_RETURN(const std::string sealed, database_.Query("SELECT state FROM learned"));
  if (const std::optional<std::string> learned = Unsealed(sealed)) filters.offer_learned(*learned);

  absl::flat_hash_set<NamespaceRow> unused;
  KVTIER_ASSIGN_OR_RETURN(Statement spaces,
                          database_.Prepare("SELECT * FROM namespaces ORDER BY id"));
  absl::StatusOr<bool> more;
  while ((more = spaces.Step()).value_or(false)) {
    const NamespaceRow row{spaces.Integer(0)};
    unused.insert(row);
    std::optional<NamespaceRecord> record = DecodeNamespace(row, spaces.Blob(1));
    if (!record) continue;
    record->tenant = Unsealed(spaces.Blob(2));
    record->fields = Unsealed(spaces.Blob(3)).value_or("");
    filters.offer_namespace(*record);
  }
  KVTIER_RETURN_IF_ERROR(more.status());

  KVTIER_ASSIGN_OR_RETURN(Statement segments,
                          database_.Prepare("SELECT * FROM segments ORDER BY id"));
  SegmentRecord record;
  while ((more = segments.Step()).value_or(false)) {
    record.row = SegmentRow{segments.Integer(0)};
    record.space = NamespaceRow{segments.Integer(1)};
    record.key = segments.Blob(2);
    record.parent = segments.Blob(3);
    record.slot = static_cast<uint32_t>(segments.Integer(4) & ~kPinnedBit);
    record.pinned = (segments.Integer(4) & kPinnedBit) != 0;
    record.size = Bytes(segments.Integer(5));
    record.checksum = segments.Integer(6);
    record.extents = DecodeExtents(segments.Blob(7)).value_or(ExtentList());
    record.usage = {UnixTime(segments.Integer(8)), static_cast<uint64_t>(segments.Integer(9))};
    record.note = Unsealed(segments.Blob(10)).value_or("");
    if (IsWellFormed(record) && filters.keep_segment(record)) {
      unused.erase(record.space);
    } else {
      segments_to_erase.push_back(record.row);
    }
  }
  namespaces_to_erase.assign(unused.begin(), unused.end());
  return more.status();
}

absl::Status SsdIndex::Commit(std::span<const IndexChange> changes) {
  while (!changes.empty()) {
    if (frames_ > frame_limit_ / 2) KVTIER_RETURN_IF_ERROR(Checkpoint("RESTART"));
    if (absl::Status status = CommitSome(changes); !status.ok()) {
      database_.Execute("ROLLBACK").IgnoreError();  // Fails only if SQLite has rolled back already.
      return status;
    }
  }
  return absl::OkStatus();
}

// Takes as many changes off the front as the log has room for, and at least one.
absl::Status SsdIndex::CommitSome(std::span<const IndexChange>& changes) {
  KVTIER_RETURN_IF_ERROR(database_.Execute("BEGIN"));
  std::optional<SegmentRow> last_update;
  uint64_t frames = frames_ + MostFrames(changes.front(), last_update);
  do {
    KVTIER_RETURN_IF_ERROR(Apply(changes.front()));
    changes = changes.subspan(1);
  } while (!changes.empty() &&
           (frames += MostFrames(changes.front(), last_update)) <= frame_limit_);
  return database_.Execute("COMMIT");
}

absl::Status SsdIndex::Apply(const IndexChange& change) {
  const auto integer = [](auto value) { return static_cast<int64_t>(value); };
  return std::visit(
      Overloaded{
          [&](const NamespaceRecord& record) {
            return insert_namespace_.Run(integer(record.row), EncodeNamespace(record),
                                         record.tenant ? WithChecksum(*record.tenant) : "",
                                         Sealed(record.fields));
          },
          [&](const SegmentRecord& record) {
            return insert_segment_.Run(integer(record.row), integer(record.space), record.key,
                                       record.parent, SlotColumn(record.slot, record.pinned),
                                       integer(record.size.count()), integer(record.checksum),
                                       EncodeExtents(record.extents), record.usage.last_use.count(),
                                       integer(record.usage.reuse), Sealed(record.note));
          },
          [&](const SetParent& link) { return set_parent_.Run(link.parent, integer(link.row)); },
          [&](const SetPin& pin) {
            return set_slot_.Run(SlotColumn(pin.slot, pin.pinned), integer(pin.row));
          },
          [&](const SetExtents& move) {
            return set_extents_.Run(EncodeExtents(move.extents), integer(move.row));
          },
          [&](const SetNote& note) { return set_note_.Run(Sealed(note.note), integer(note.row)); },
          [&](const SetUsage& use) {
            return set_usage_.Run(use.usage.last_use.count(), integer(use.usage.reuse),
                                  integer(use.row));
          },
          [&](const SetLearned& state) { return set_learned_.Run(WithChecksum(state.learned)); },
          [&](NamespaceRow row) { return erase_namespace_.Run(integer(row)); },
          [&](SegmentRow row) { return erase_segment_.Run(integer(row)); }},
      change);
}

}  // namespace kvtier
