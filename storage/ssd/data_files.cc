#include "storage/ssd/data_files.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/errors.h"
#include "base/size_text.h"
#include "storage/ssd/budget.h"

namespace kvtier {
namespace {

constexpr Bytes kGrowthStep = MiB(128);

}  // namespace

absl::StatusOr<std::unique_ptr<DataFiles>> DataFiles::Open(const Config& config,
                                                           IoBackend& backend) {
  std::unique_ptr<DataFiles> files(new DataFiles(config, backend));
  Bytes longest;
  for (const std::filesystem::path& directory : config.directories) {
    KVTIER_ASSIGN_OR_RETURN(files->files_.emplace_back(),
                            files->OpenFile(directory / kDataFileName));
    KVTIER_ASSIGN_OR_RETURN(const Bytes size, FileSize(files->files_.back().get()));
    longest = std::max(longest, size);
  }
  // What one file has lost fails its checksums, and costs nothing that the others hold.
  longest = config.directories.size() == 1 ? RoundDown(longest, kPageSize)
                                           : RoundUp(longest, kStripeSize);
  for (const UniqueFd& file : files->files_) {
    struct stat info {};
    if (fstat(file.get(), &info) != 0) return SystemError(errno, "cannot inspect the data file");
    if (Bytes(info.st_size) != longest)
      KVTIER_RETURN_IF_ERROR(backend.Truncate(file.get(), longest));
    if (Bytes(info.st_blocks) * S_BLKSIZE < longest) files->sparse_ = true;
    files->states_.push_back({info.st_dev, info.st_ino});
    files->can_punch_ = files->can_punch_ && backend.CanPunch(file.get());
  }
  files->file_size_ = longest.count();
  files->solid_size_ = files->SolidFileSize(config.capacity);
  return files;
}

absl::StatusOr<UniqueFd> DataFiles::OpenFile(const std::filesystem::path& path) {
  UniqueFd fd(open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600));
  if (!fd.valid()) return SystemError(errno, "cannot open {}", path.string());
  const UniqueFd directory(open(path.parent_path().c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (fsync(directory.get()) != 0)
    return SystemError(errno, "cannot sync {}", path.parent_path().string());
  if (!config_.direct) return fd;
  const Bytes alignment = backend_.DirectAlignment(fd.get()).value_or(kPageSize);
  if (alignment == Bytes(0)) {
    direct_refusal_ = fmt::format("{} has no direct I/O", path.parent_path().string());
  } else if (kPageSize % alignment != Bytes(0)) {
    direct_refusal_ =
        fmt::format("O_DIRECT in {} needs blocks of {}, and segments lie in {}",
                    path.parent_path().string(), FormatSize(alignment), FormatSize(kPageSize));
  } else if (fcntl(fd.get(), F_SETFL, O_DIRECT) != 0) {
    direct_refusal_ =
        Message(SystemError(errno, "O_DIRECT is refused in {}", path.parent_path().string()));
  }
  return fd;
}

Bytes DataFiles::FileSizeFor(const ExtentList& extents) const {
  Bytes end;
  for (const Extent& extent : extents) end = std::max(end, extent.end());
  return files_.size() == 1 ? end : RoundUp(end, kStripeSize * files_.size()) / files_.size();
}

bool DataFiles::Cover(const ExtentList& extents) const {
  return FileSizeFor(extents) <= Bytes(file_size_);
}

Bytes DataFiles::SolidFileSize(Bytes addresses) const {
  return files_.size() == 1 ? addresses : RoundDown(addresses / files_.size(), kStripeSize);
}

// How much of that file lies below the address.
Bytes DataFiles::InFile(size_t file, Bytes address) const {
  const Bytes round = kStripeSize * files_.size();
  const Bytes start = kStripeSize * file;
  return kStripeSize * (address / round) + std::clamp(address % round, start, start + kStripeSize) -
         start;
}

absl::Status DataFiles::CheckReserve(Bytes wanted) const {
  for (size_t i = 0; i < files_.size(); ++i) {
    KVTIER_ASSIGN_OR_RETURN(const Bytes free, FreeSpace(files_[i].get()));
    if (free >= min_free_.load() && free - min_free_ >= wanted) continue;
    return Error(Code::kResourceExhausted,
                 "{} has {} free, which leaves no room above --min-free {}",
                 config_.directories[i].string(), FormatSize(free), FormatSize(min_free_));
  }
  return absl::OkStatus();
}

absl::Status DataFiles::Reserve(const ExtentList& extents, Bytes in_flight) {
  if (!Cover(extents)) KVTIER_RETURN_IF_ERROR(Grow(FileSizeFor(extents)));
  return sparse_ ? CheckReserve(TotalSize(extents) + in_flight) : absl::OkStatus();
}

absl::Status DataFiles::Grow(Bytes needed) {
  const Bytes before(file_size_);
  // The directories may share one file system.
  const auto check = [&](Bytes size) { return CheckReserve((size - before) * files_.size()); };
  Bytes size = std::max(needed, std::min(RoundUp(needed, kGrowthStep), solid_size_));
  if (!check(size).ok()) size = needed;
  KVTIER_RETURN_IF_ERROR(check(size));
  const Bytes solid = std::clamp(solid_size_, before, size);
  if (solid < size) sparse_ = true;
  for (const UniqueFd& file : files_) {
    ++config_.counts->allocations;
    if (solid > before)
      KVTIER_RETURN_IF_ERROR(backend_.Allocate(file.get(), {before, solid - before}));
    if (solid < size) KVTIER_RETURN_IF_ERROR(backend_.Truncate(file.get(), size));
  }
  file_size_ = size.count();
  return absl::OkStatus();
}

absl::Status DataFiles::Resize(ExtentList holes, Bytes solid_below) {
  solid_size_ = SolidFileSize(solid_below);
  std::ranges::sort(holes, std::greater(), &Extent::offset);
  Bytes end = addresses();
  for (const Extent& hole : holes) {
    if (hole.end() >= end) end = std::min(end, hole.offset);
  }
  const Bytes size = FileSizeFor({{Bytes(0), end}});
  file_size_ = size.count();
  if (size == Bytes(0)) sparse_ = false;
  for (size_t i = 0; i < files_.size(); ++i) {
    KVTIER_ASSIGN_OR_RETURN(const Bytes length, FileSize(files_[i].get()));
    if (length > size) KVTIER_RETURN_IF_ERROR(backend_.Truncate(files_[i].get(), size));
    for (const Extent& hole : holes) {
      const Bytes from = InFile(i, hole.offset);
      const Bytes to = std::min(InFile(i, hole.end()), size);
      if (from >= to || !can_punch_) continue;
      sparse_ = true;
      KVTIER_RETURN_IF_ERROR(backend_.Punch(files_[i].get(), {from, to - from}));
    }
  }
  return absl::OkStatus();
}

absl::Status DataFiles::Sync() {
  const Lock turn(sync_mutex_);
  for (const UniqueFd& file : files_) {
    KVTIER_RETURN_IF_ERROR(sync_failure());
    ++config_.counts->syncs;
    const absl::Status status = backend_.Sync(file.get());
    const Lock lock(failure_mutex_);
    sync_failure_ = status;
  }
  return sync_failure();
}

absl::Status DataFiles::sync_failure() const {
  const Lock lock(failure_mutex_);
  return sync_failure_;
}

absl::Status DataFiles::CheckStillThere() const {
  for (size_t i = 0; i < files_.size(); ++i) {
    FileState expected = states_[i];
    const auto check = [&] {
      expected.size = Bytes(file_size_);
      return expected.CheckStillAt(config_.directories[i] / kDataFileName);
    };
    // Resize lowers the size before it cuts the file, so a second look tells it from damage.
    if (!check().ok()) KVTIER_RETURN_IF_ERROR(check());
  }
  return absl::OkStatus();
}

std::vector<IoPiece> DataFiles::Pieces(const ExtentList& on_disk, std::byte* base,
                                       const ExtentList& in_memory) const {
  static_assert(kStripeSize <= kMaxIoSize);
  std::vector<IoPiece> pieces;
  ExtentCursor memory(in_memory);
  for (const Extent& extent : on_disk) {
    for (Bytes at = extent.offset; at < extent.end();) {
      const uint64_t stripe = at / kStripeSize;
      const Bytes into_stripe = at % kStripeSize;
      const Bytes room = files_.size() == 1 ? kMaxIoSize : kStripeSize - into_stripe;
      const Extent piece = memory.Take(std::min(room, extent.end() - at));
      pieces.push_back({files_[stripe % files_.size()].get(),
                        kStripeSize * (stripe / files_.size()) + into_stripe,
                        {base + piece.offset.count(), piece.size.count()}});
      at += piece.size;
    }
  }
  return pieces;
}

}  // namespace kvtier
