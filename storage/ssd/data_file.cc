#include "storage/ssd/data_file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/errors.h"
#include "base/size_text.h"

namespace kvtier {
namespace {

constexpr Bytes kGrowthStep = MiB(128);

Bytes EndOf(const ExtentList& extents) {
  Bytes end;
  for (const Extent& extent : extents) end = std::max(end, extent.end());
  return end;
}

}  // namespace

absl::StatusOr<std::unique_ptr<DataFile>> DataFile::Open(const Config& config, IoBackend& backend) {
  std::unique_ptr<DataFile> file(new DataFile(config, backend));
  KVTIER_RETURN_IF_ERROR(file->OpenFile());
  const int fd = file->file_.get();
  struct stat info {};
  if (fstat(fd, &info) != 0) return SystemError(errno, "cannot inspect the data file");
  const Bytes size = RoundDown(Bytes(info.st_size), kPageSize);
  if (Bytes(info.st_size) != size) KVTIER_RETURN_IF_ERROR(backend.Truncate(fd, size));
  file->sparse_ = Bytes(info.st_blocks) * S_BLKSIZE < size;
  file->state_ = {info.st_dev, info.st_ino};
  file->can_punch_ = backend.CanPunch(fd);
  file->size_ = size;
  file->solid_size_ = config.capacity;
  return file;
}

absl::Status DataFile::OpenFile() {
  const std::filesystem::path path = config_.directory / kDataFileName;
  file_ = UniqueFd(open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600));
  if (!file_.valid()) return SystemError(errno, "cannot open {}", path.string());
  const UniqueFd directory(open(config_.directory.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (fsync(directory.get()) != 0)
    return SystemError(errno, "cannot sync {}", config_.directory.string());
  if (!config_.direct) return absl::OkStatus();
  const Bytes alignment = backend_.DirectAlignment(file_.get()).value_or(kPageSize);
  if (alignment == Bytes(0)) {
    direct_refusal_ = fmt::format("{} has no direct I/O", config_.directory.string());
  } else if (kPageSize % alignment != Bytes(0)) {
    direct_refusal_ =
        fmt::format("O_DIRECT in {} needs blocks of {}, and segments lie in {}",
                    config_.directory.string(), FormatSize(alignment), FormatSize(kPageSize));
  } else if (fcntl(file_.get(), F_SETFL, O_DIRECT) != 0) {
    direct_refusal_ =
        Message(SystemError(errno, "O_DIRECT is refused in {}", config_.directory.string()));
  }
  return absl::OkStatus();
}

bool DataFile::Cover(const ExtentList& extents) const { return EndOf(extents) <= size(); }

absl::Status DataFile::CheckReserve(Bytes wanted) const {
  KVTIER_ASSIGN_OR_RETURN(const Bytes free, FreeSpace(file_.get()));
  if (free >= min_free_.load() && free - min_free_ >= wanted) return absl::OkStatus();
  return Error(Code::kResourceExhausted, "{} has {} free, which leaves no room above --min-free {}",
               config_.directory.string(), FormatSize(free), FormatSize(min_free_));
}

absl::Status DataFile::Reserve(const ExtentList& extents, Bytes in_flight) {
  if (!Cover(extents)) KVTIER_RETURN_IF_ERROR(Grow(EndOf(extents)));
  return sparse_ ? CheckReserve(TotalSize(extents) + in_flight) : absl::OkStatus();
}

absl::Status DataFile::Grow(Bytes needed) {
  const Bytes before = size_;
  Bytes size = std::max(needed, std::min(RoundUp(needed, kGrowthStep), solid_size_));
  if (!CheckReserve(size - before).ok()) size = needed;
  KVTIER_RETURN_IF_ERROR(CheckReserve(size - before));
  const Bytes solid = std::clamp(solid_size_, before, size);
  if (solid < size) sparse_ = true;
  ++config_.counts->allocations;
  if (solid > before)
    KVTIER_RETURN_IF_ERROR(backend_.Allocate(file_.get(), {before, solid - before}));
  if (solid < size) KVTIER_RETURN_IF_ERROR(backend_.Truncate(file_.get(), size));
  size_ = size;
  return absl::OkStatus();
}

absl::Status DataFile::Resize(ExtentList holes, Bytes solid_below) {
  solid_size_ = solid_below;
  std::ranges::sort(holes, std::greater(), &Extent::offset);
  Bytes size = size_;
  for (const Extent& hole : holes) {
    if (hole.end() >= size) size = std::min(size, hole.offset);
  }
  size_ = size;
  if (size == Bytes(0)) sparse_ = false;
  KVTIER_ASSIGN_OR_RETURN(const Bytes length, FileSize(file_.get()));
  if (length > size) KVTIER_RETURN_IF_ERROR(backend_.Truncate(file_.get(), size));
  for (const Extent& hole : holes) {
    if (hole.offset >= size || !can_punch_) continue;
    sparse_ = true;
    KVTIER_RETURN_IF_ERROR(backend_.Punch(file_.get(), hole));
  }
  return absl::OkStatus();
}

absl::Status DataFile::Sync() {
  const Lock turn(sync_mutex_);
  KVTIER_RETURN_IF_ERROR(sync_failure());
  ++config_.counts->syncs;
  const absl::Status status = backend_.Sync(file_.get());
  const Lock lock(failure_mutex_);
  return sync_failure_ = status;
}

absl::Status DataFile::sync_failure() const {
  const Lock lock(failure_mutex_);
  return sync_failure_;
}

absl::Status DataFile::CheckStillThere() const {
  const auto check = [&] {
    return FileState{state_.device, state_.inode, size_}.CheckStillAt(config_.directory /
                                                                      kDataFileName);
  };
  // Resize lowers the size before it cuts the file, so a second look tells it from damage.
  return check().ok() ? absl::OkStatus() : check();
}

std::vector<IoPiece> DataFile::Pieces(const ExtentList& on_disk, std::byte* base,
                                      const ExtentList& in_memory) const {
  std::vector<IoPiece> pieces;
  ExtentCursor memory(in_memory);
  for (const Extent& extent : on_disk) {
    for (Bytes at = extent.offset; at < extent.end();) {
      const Extent piece = memory.Take(std::min(kMaxIoSize, extent.end() - at));
      pieces.push_back({file_.get(), at, {base + piece.offset.count(), piece.size.count()}});
      at += piece.size;
    }
  }
  return pieces;
}

}  // namespace kvtier
