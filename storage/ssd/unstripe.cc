#include "storage/ssd/unstripe.h"

#include <fcntl.h>
#include <unistd.h>

#include <deque>
#include <map>

#include "absl/container/flat_hash_map.h"
#include "base/errors.h"
#include "base/mutex.h"
#include "storage/extent_allocator.h"
#include "storage/small_file.h"
#include "storage/ssd/directory.h"
#include "storage/ssd/index.h"
#include "storage/ssd/io_backend.h"

namespace kvtier {
namespace {

namespace fs = std::filesystem;

constexpr Bytes kStripe = MiB(1);
constexpr size_t kRowsPerCommit = 4096;

// Format 1's addresses: MiB i is MiB i / files of the data file in directory i mod files.
struct Stripes {
  struct Piece {
    size_t file;
    Extent in_file;
  };

  std::vector<Piece> PiecesOf(const ExtentList& extents) const {
    std::vector<Piece> pieces;
    for (const Extent& extent : extents) {
      for (Bytes at = extent.offset; at < extent.end(); at += pieces.back().in_file.size) {
        const Bytes size = std::min(extent.end() - at, kStripe - at % kStripe);
        pieces.push_back(
            {at / kStripe % files, {kStripe * (at / kStripe / files) + at % kStripe, size}});
      }
    }
    return pieces;
  }

  void AppendAddresses(size_t file, Extent in_file, ExtentList& extents) const {
    for (Bytes at = in_file.offset; at < in_file.end(); at = RoundDown(at, kStripe) + kStripe) {
      Append({kStripe * (at / kStripe * files + file) + at % kStripe,
              std::min(in_file.end() - at, kStripe - at % kStripe)},
             extents);
    }
  }

  static void Append(Extent extent, ExtentList& extents) {
    if (extents.empty() || extents.back().end() != extent.offset) return extents.push_back(extent);
    extents.back().size += extent.size;
  }

  size_t files;
};

// Moves each segment into a single directory's data file. The store is a valid striped store
// throughout: bytes are copied to free space and synced before their row changes, and their old
// place is given up only after that.
class Gathering {
 public:
  Gathering(std::vector<fs::path> directories, SsdIndex& index)
      : directories_(std::move(directories)), stripes_{directories_.size()}, index_(index) {}

  // `room` is how much the files may take together.
  absl::Status Run(Bytes room, absl::FunctionRef<bool()> stop) {
    KVTIER_RETURN_IF_ERROR(ReadRows());
    // A round's bytes exist twice until it is committed. The rest of the room is for longer rows.
    // Format 1 kept 1/256 free, so the files had that much room even if --ssd was lowered since.
    const Bytes spare = std::max(room - std::min(room, stored_), stored_ / 256);
    round_ = std::clamp(RoundDown(spare / 2, kPageSize), KiB(64), MiB(256));
    KVTIER_RETURN_IF_ERROR(GiveBackFreeSpace(ChooseFiles()));
    while (!rows_.empty()) {
      if (stop()) return absl::CancelledError("the daemon is stopping");
      KVTIER_RETURN_IF_ERROR(MoveOneRound());
    }
    return absl::OkStatus();
  }

 private:
  struct Row {
    SegmentRow id;
    size_t position;  // A hash of the namespace and the key.
    size_t parent;
    ExtentList extents;
    size_t file = 0;  // Where it belongs.
  };

  absl::Status ReadRows() {
    for (const fs::path& directory : directories_) {
      const fs::path path = directory / kDataFileName;
      files_.emplace_back(open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600));
      if (!files_.back().valid()) return SystemError(errno, "cannot open {}", path.string());
      KVTIER_ASSIGN_OR_RETURN(const Bytes size, FileSize(files_.back().get()));
      length_ = std::max(length_, RoundUp(size, kStripe));
    }
    ExtentAllocator addresses(length_ * files_.size());
    const auto keep = [&](const SegmentRecord& record) {
      if (!addresses.Reserve(record.extents)) return false;
      rows_.push_back({record.row, absl::HashOf(record.space, record.key),
                       absl::HashOf(record.space, record.parent), record.extents});
      stored_ += TotalSize(record.extents);
      return true;
    };
    return index_.Recover({[](const NamespaceRecord&) {}, keep});
  }

  // A segment follows its parent until that file has its share of the bytes or of the rows. Returns
  // each file's bytes. The choice does not depend on where segments lie, so a second try repeats
  // it.
  std::vector<Bytes> ChooseFiles() {
    std::vector<Bytes> bytes(files_.size());
    std::vector<uint64_t> rows(files_.size());
    const auto share_of = [&](size_t file) {
      return std::max(
          static_cast<double>(bytes[file].count()) / static_cast<double>(stored_.count()),
          static_cast<double>(rows[file]) / static_cast<double>(rows_.size()));
    };
    absl::flat_hash_map<size_t, size_t> file_of_position;
    for (Row& row : rows_) {
      for (size_t file = 0; file < files_.size(); ++file) {
        if (share_of(file) < share_of(row.file)) row.file = file;
      }
      for (const size_t relative : {row.parent, row.position}) {
        const auto found = file_of_position.find(relative);
        if (found != file_of_position.end() &&
            share_of(found->second) * static_cast<double>(files_.size()) < 1)
          row.file = found->second;
      }
      file_of_position[row.position] = row.file;
      bytes[row.file] += TotalSize(row.extents);
      ++rows[row.file];
    }
    return bytes;
  }

  // Each file gets addresses for more than its own segments. So as long as any segment is astray,
  // some file that awaits bytes has free space, and every round moves something.
  absl::Status GiveBackFreeSpace(const std::vector<Bytes>& own_bytes) {
    for (const Bytes own : own_bytes)
      space_.emplace_back(std::max(length_, own + Padded(round_ / files_.size())));
    for (const Row& row : rows_) {
      for (const auto& [file, in_file] : stripes_.PiecesOf(row.extents))
        KVTIER_INVARIANT(space_[file].Reserve({in_file}));
    }
    for (size_t file = 0; file < files_.size(); ++file) {
      for (const Extent& hole : space_[file].AllocateHighest(space_[file].free()))
        KVTIER_RETURN_IF_ERROR(GiveBack({file, hole}));
    }
    return absl::OkStatus();
  }

  absl::Status GiveBack(const Stripes::Piece& piece) {
    space_[piece.file].Free({piece.in_file});
    const int fd = files_[piece.file].get();
    return disk_->CanPunch(fd) ? disk_->Punch(fd, piece.in_file) : absl::OkStatus();
  }

  absl::Status MoveOneRound() {
    std::vector<IndexChange> changes;
    std::vector<Stripes::Piece> vacated;
    Bytes left = round_;
    for (size_t unseen = rows_.size(); unseen > 0 && left > Bytes(0) && read_error_.ok();
         --unseen, rows_.pop_front()) {
      Row& row = rows_.front();
      const Bytes before = left;
      bool astray = false;
      for (const auto& [file, from] : stripes_.PiecesOf(std::exchange(row.extents, {}))) {
        const Bytes size =
            file == row.file ? Bytes(0) : std::min({from.size, left, space_[row.file].free()});
        if (size > Bytes(0)) {
          vacated.push_back({file, {from.offset, size}});
          KVTIER_RETURN_IF_ERROR(CopyIn(vacated.back(), row));
          left -= size;
        }
        stripes_.AppendAddresses(file, {from.offset + size, from.size - size}, row.extents);
        astray = astray || (file != row.file && size < from.size);
      }
      if (left < before) changes.emplace_back(SetExtents{row.id, row.extents});
      if (astray) rows_.push_back(row);
    }
    for (const UniqueFd& file : files_) KVTIER_RETURN_IF_ERROR(disk_->Sync(file.get()));
    KVTIER_RETURN_IF_ERROR(index_.Commit(changes));
    for (const Stripes::Piece& piece : vacated) KVTIER_RETURN_IF_ERROR(GiveBack(piece));
    return read_error_;
  }

  // Bytes that cannot be read become zeros, so that a bad sector costs one segment its checksum.
  // The try then ends with this round, so that a disk that fails for a while costs no more than
  // that.
  absl::Status CopyIn(const Stripes::Piece& from, Row& row) {
    buffer_.resize(from.in_file.size.count());
    const ssize_t read = pread(files_[from.file].get(), buffer_.data(), buffer_.size(),
                               static_cast<off_t>(from.in_file.offset.count()));
    if (read < 0)
      read_error_ = SystemError(errno, "lost a segment in {}", directories_[from.file].string());
    std::fill(buffer_.begin() + std::max<ssize_t>(read, 0), buffer_.end(), 0);
    const char* next = buffer_.data();
    const ExtentList places = *space_[row.file].Allocate(from.in_file.size);
    for (const Extent& to : places) {
      errno = ENOSPC;  // What a short write means; it sets no errno.
      if (pwrite(files_[row.file].get(), next, to.size.count(),
                 static_cast<off_t>(to.offset.count())) != static_cast<ssize_t>(to.size.count()))
        return SystemError(errno, "cannot write in {}", directories_[row.file].string());
      next += to.size.count();
      stripes_.AppendAddresses(row.file, to, row.extents);
    }
    return absl::OkStatus();
  }

  const std::vector<fs::path> directories_;
  const Stripes stripes_;
  SsdIndex& index_;
  const std::unique_ptr<IoBackend> disk_ = MakePlainBackend();
  std::vector<UniqueFd> files_;
  std::vector<ExtentAllocator> space_;
  std::deque<Row> rows_;  // Those that may still be astray.
  std::vector<char> buffer_;
  Bytes length_;  // Of the longest file.
  Bytes stored_;
  Bytes round_;
  absl::Status read_error_;
};

// Writes the index of the segments that have been gathered in one directory.
absl::Status WriteOwnIndex(const fs::path& directory, size_t file, const Stripes& stripes,
                           SsdIndex& striped, const SsdBudget& budget) {
  const std::string draft = (directory / kOwnIndexFileName).string() + ".new";
  for (const char* suffix : {"", "-wal", "-journal"}) std::remove((draft + suffix).c_str());
  KVTIER_ASSIGN_OR_RETURN(std::unique_ptr<SsdIndex> own, SsdIndex::Open(draft, budget));
  absl::flat_hash_map<NamespaceRow, NamespaceRecord> unlisted;
  std::vector<IndexChange> changes;
  absl::Status status;
  const auto copy = [&](SegmentRecord record) {
    const std::vector<Stripes::Piece> pieces = stripes.PiecesOf(std::exchange(record.extents, {}));
    if (pieces.front().file != file || !status.ok()) return true;
    for (const Stripes::Piece& piece : pieces) Stripes::Append(piece.in_file, record.extents);
    if (auto space = unlisted.extract(record.space))
      changes.emplace_back(std::move(space.mapped()));
    changes.emplace_back(std::move(record));
    if (changes.size() >= kRowsPerCommit) status = own->Commit(std::exchange(changes, {}));
    return true;
  };
  KVTIER_RETURN_IF_ERROR(
      striped.Recover({[&](const NamespaceRecord& space) { unlisted[space.row] = space; }, copy}));
  KVTIER_RETURN_IF_ERROR(status);
  KVTIER_RETURN_IF_ERROR(own->Commit(changes));
  KVTIER_RETURN_IF_ERROR(own->Resize(budget, /*compact=*/true));  // Empties the log into the file.
  own.reset();
  return RenameDurably(draft, directory / kOwnIndexFileName);
}

absl::Status GatherAndIndex(const std::vector<fs::path>& directories, Bytes total,
                            absl::FunctionRef<bool()> stop) {
  // Only the first directory's generations counted. The new version keeps format 1 daemons out.
  KVTIER_ASSIGN_OR_RETURN(std::optional<Manifest> manifest, ReadManifest(directories.front()));
  if (!manifest) return absl::UnavailableError("its manifest has gone");
  for (const fs::path& directory : directories) {
    KVTIER_RETURN_IF_ERROR(WriteManifest(directory, *manifest));
    ++manifest->directory_number;
  }
  // No page limit: the rows fitted before, and the budget may have been lowered since.
  SsdBudget budget = SsdBudget::Divide(total);
  budget.index = GiB(1024);
  const fs::path path = directories.front() / kIndexFileName;
  std::string warning;
  KVTIER_ASSIGN_OR_RETURN(const std::unique_ptr<SsdIndex> striped,
                          SsdIndex::OpenOrSetAside(path, budget, warning));
  const Bytes other_files = AllocatedSize(path) + budget.log + KiB(64) * directories.size() +
                            AllocatedSize(directories.front() / kDamagedIndexFileName);
  KVTIER_RETURN_IF_ERROR(
      Gathering(directories, *striped).Run(total - std::min(total, other_files), stop));
  KVTIER_RETURN_IF_ERROR(striped->Resize(budget, /*compact=*/true));
  // The first directory's comes last, and so proves that all have theirs.
  for (size_t file = directories.size(); file-- > 0;) {
    KVTIER_RETURN_IF_ERROR(
        WriteOwnIndex(directories[file], file, {directories.size()}, *striped, budget));
  }
  return absl::OkStatus();
}

}  // namespace

bool IsStriped(const std::string& directory) {
  return ReadManifest(directory).value_or(std::nullopt).value_or(Manifest()).directory_count > 1;
}

absl::Status Unstripe(const std::string& directory, const SsdConfig& config,
                      absl::FunctionRef<bool()> stop) {
  static Mutex one_at_a_time;
  const Lock turn(one_at_a_time);
  KVTIER_ASSIGN_OR_RETURN(std::optional<Manifest> own, ReadManifest(directory));
  if (!own || own->directory_count == 1) return absl::OkStatus();

  std::map<uint32_t, fs::path> by_number;
  std::vector<UniqueFd> locks;
  bool indexed = false;  // Every directory, named or not, has its own index.
  for (const std::string& other : config.directories) {
    const Manifest found = ReadManifest(other).value_or(std::nullopt).value_or(Manifest());
    if (found.store_id != own->store_id) continue;
    indexed =
        indexed || found.directory_count == 1 ||
        (found.directory_number == 0 && FileState::Of(fs::path(other) / kOwnIndexFileName).ok());
    if (found.directory_count != own->directory_count) continue;
    KVTIER_ASSIGN_OR_RETURN(locks.emplace_back(), LockDirectory(other));
    by_number[found.directory_number] = other;
  }
  std::vector<fs::path> members;
  members.reserve(by_number.size());
  for (const auto& [number, member] : by_number) members.push_back(member);
  if (!indexed && members.size() != own->directory_count) {
    return Error(
        Code::kUnavailable,
        "{} is a part of a store that an earlier kvtierd striped over {} directories, and "
        "only {} of them are there; start once with all of them, or empty it to begin anew",
        directory, own->directory_count, members.size());
  }
  if (!indexed) KVTIER_RETURN_IF_ERROR(GatherAndIndex(members, config.budget, stop));
  // Directory::Open then puts each one's own index in place.
  for (const fs::path& member : members) {
    KVTIER_ASSIGN_OR_RETURN(own, ReadManifest(member));
    if (own) KVTIER_RETURN_IF_ERROR(WriteManifest(member, {own->store_id, own->generations}));
  }
  return absl::OkStatus();
}

}  // namespace kvtier
