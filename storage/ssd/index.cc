#include "storage/ssd/index.h"

#include <fcntl.h>

#include "absl/container/flat_hash_set.h"
#include "base/errors.h"
#include "base/overloaded.h"
#include "base/posix.h"
#include "storage/ssd/index_rows.h"
#include "storage/ssd/manifest.h"

namespace kvtier {
namespace {

constexpr Bytes kFrameSize = kPageSize + Bytes(24);
// For the log's header, and for the inner and free-list pages that any transaction may change.
constexpr uint64_t kSpareFrames = 24;

constexpr uint64_t kFramesForAnyChange = 8;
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

constexpr const char* kSchema = R"sql(
  CREATE TABLE namespaces (id INTEGER PRIMARY KEY, record BLOB);
  CREATE TABLE segments (id INTEGER PRIMARY KEY, namespace INTEGER, key BLOB, parent BLOB,
                         slot INTEGER, size INTEGER, checksum INTEGER, extents BLOB);
)sql";

// New rows go to the table's end and share pages. Any other change can rebalance its page with two
// siblings and a new page, under their parent, and change the pages that map them.
uint64_t MostFrames(const IndexChange& change) {
  const auto* record = std::get_if<SegmentRecord>(&change);
  if (record == nullptr) return kFramesForAnyChange;
  return 1 + IndexCost(record->key.size(), record->extents.size()) / kWorstFill / kPageSize;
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

absl::Status SsdIndex::SetUp() {
  KVTIER_RETURN_IF_ERROR(database_.Execute(kSettings));
  KVTIER_ASSIGN_OR_RETURN(const std::string verdict, database_.Query("PRAGMA quick_check(1)"));
  if (verdict != "ok") return absl::DataLossError("index: it fails SQLite's integrity check");
  KVTIER_ASSIGN_OR_RETURN(const std::string version, database_.Query("PRAGMA user_version"));
  if (version == "0") {
    KVTIER_RETURN_IF_ERROR(database_.Execute(
        fmt::format("BEGIN; {} PRAGMA user_version = {}; COMMIT", kSchema, kFormatVersion)));
  } else if (version != std::to_string(kFormatVersion)) {
    return Error(Code::kDataLoss, "index: it has format {}, unlike its manifest", version);
  }
  // A file that was created without it can shrink only after being rebuilt once.
  KVTIER_ASSIGN_OR_RETURN(const uint64_t shrinks, Count("PRAGMA auto_vacuum"));
  if (shrinks == 0) KVTIER_RETURN_IF_ERROR(database_.Execute("VACUUM"));
  // A full disk has no room for a checkpoint, but can be read. The first commit then makes one.
  frames_ = frame_limit_;
  if (absl::Status status = Checkpoint("TRUNCATE"); !absl::IsResourceExhausted(status))
    KVTIER_RETURN_IF_ERROR(status);
  database_.ReportLogLength(&frames_);

  KVTIER_ASSIGN_OR_RETURN(insert_namespace_,
                          database_.Prepare("REPLACE INTO namespaces (id, record) VALUES (?, ?)"));
  KVTIER_ASSIGN_OR_RETURN(erase_namespace_,
                          database_.Prepare("DELETE FROM namespaces WHERE id = ?"));
  KVTIER_ASSIGN_OR_RETURN(
      insert_segment_,
      database_.Prepare("REPLACE INTO segments (id, namespace, key, parent, slot, size, checksum, "
                        "extents) VALUES (?, ?, ?, ?, ?, ?, ?, ?)"));
  KVTIER_ASSIGN_OR_RETURN(erase_segment_, database_.Prepare("DELETE FROM segments WHERE id = ?"));
  KVTIER_ASSIGN_OR_RETURN(set_slot_,
                          database_.Prepare("UPDATE segments SET slot = ? WHERE id = ?"));
  KVTIER_ASSIGN_OR_RETURN(set_parent_,
                          database_.Prepare("UPDATE segments SET parent = ? WHERE id = ?"));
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
  absl::flat_hash_set<NamespaceRow> unused;
  KVTIER_ASSIGN_OR_RETURN(Statement spaces,
                          database_.Prepare("SELECT id, record FROM namespaces ORDER BY id"));
  absl::StatusOr<bool> more;
  while ((more = spaces.Step()).value_or(false)) {
    const NamespaceRow row{spaces.Integer(0)};
    unused.insert(row);
    if (const std::optional<NamespaceRecord> record = DecodeNamespace(row, spaces.Blob(1)))
      filters.offer_namespace(*record);
  }
  KVTIER_RETURN_IF_ERROR(more.status());

  KVTIER_ASSIGN_OR_RETURN(Statement segments,
                          database_.Prepare("SELECT id, namespace, key, parent, slot, size, "
                                            "checksum, extents FROM segments ORDER BY id"));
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
  uint64_t frames = frames_;
  do {
    frames += MostFrames(changes.front());
    KVTIER_RETURN_IF_ERROR(Apply(changes.front()));
    changes = changes.subspan(1);
  } while (!changes.empty() && frames + MostFrames(changes.front()) <= frame_limit_);
  return database_.Execute("COMMIT");
}

absl::Status SsdIndex::Apply(const IndexChange& change) {
  const auto integer = [](auto value) { return static_cast<int64_t>(value); };
  return std::visit(
      Overloaded{
          [&](const NamespaceRecord& record) {
            return insert_namespace_.Run(integer(record.row), EncodeNamespace(record));
          },
          [&](const SegmentRecord& record) {
            return insert_segment_.Run(integer(record.row), integer(record.space), record.key,
                                       record.parent, SlotColumn(record.slot, record.pinned),
                                       integer(record.size.count()), integer(record.checksum),
                                       EncodeExtents(record.extents));
          },
          [&](const SetParent& link) { return set_parent_.Run(link.parent, integer(link.row)); },
          [&](const SetPin& pin) {
            return set_slot_.Run(SlotColumn(pin.slot, pin.pinned), integer(pin.row));
          },
          [&](NamespaceRow row) { return erase_namespace_.Run(integer(row)); },
          [&](SegmentRow row) { return erase_segment_.Run(integer(row)); }},
      change);
}

}  // namespace kvtier
