#include "storage/ssd/data_files.h"

#include <fcntl.h>
#include <unistd.h>

#include "base/errors.h"
#include "base/size_text.h"
#include "storage/ssd/budget.h"
#include "storage/ssd/directories.h"

namespace kvtier {
namespace {

constexpr Bytes kGrowthStep = MiB(128);

}  // namespace

absl::StatusOr<std::unique_ptr<DataFiles>> DataFiles::Open(const Config& config,
                                                           IoBackend& backend) {
  std::unique_ptr<DataFiles> files(new DataFiles(config, backend));
  const Bytes limit = config.capacity / config.directories.size();
  Bytes shortest = limit;
  for (const std::filesystem::path& directory : config.directories) {
    const std::filesystem::path path = directory / kDataFileName;
    KVTIER_ASSIGN_OR_RETURN(UniqueFd fd, files->OpenFile(path));
    KVTIER_ASSIGN_OR_RETURN(const Bytes size, FileSize(fd.get()));
    if (size > limit && ftruncate(fd.get(), static_cast<off_t>(limit.count())) != 0) {
      return SystemError(errno, "cannot shrink {}", path.string());
    }
    shortest = std::min(shortest, RoundDown(size, kPageSize));
    files->files_.push_back(std::move(fd));
  }
  files->file_size_ = shortest.count();
  return files;
}

absl::StatusOr<UniqueFd> DataFiles::OpenFile(const std::filesystem::path& path) {
  UniqueFd fd(open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600));
  if (!fd.valid()) return SystemError(errno, "cannot open {}", path.string());
  const UniqueFd directory(open(path.parent_path().c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (fsync(directory.get()) != 0)
    return SystemError(errno, "cannot sync {}", path.parent_path().string());
  if (config_.direct && fcntl(fd.get(), F_SETFL, O_DIRECT) != 0) {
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

absl::Status DataFiles::Grow(const ExtentList& extents) {
  if (Cover(extents)) return absl::OkStatus();
  const Bytes size =
      std::min(RoundUp(FileSizeFor(extents), kGrowthStep), config_.capacity / files_.size());
  const Extent added{Bytes(file_size_), size - Bytes(file_size_)};
  for (size_t i = 0; i < files_.size(); ++i) {
    KVTIER_ASSIGN_OR_RETURN(const Bytes free, FreeSpace(files_[i].get()));
    if (free < added.size + config_.min_free) {
      return Error(Code::kResourceExhausted,
                   "{} has {} free, and growing by {} would leave less than --min-free {}",
                   config_.directories[i].string(), FormatSize(free), FormatSize(added.size),
                   FormatSize(config_.min_free));
    }
    ++allocations_;
    KVTIER_RETURN_IF_ERROR(backend_.Allocate(files_[i].get(), added));
  }
  file_size_ = size.count();
  return absl::OkStatus();
}

absl::Status DataFiles::Sync() {
  syncs_ += files_.size();
  for (const UniqueFd& file : files_) KVTIER_RETURN_IF_ERROR(backend_.Sync(file.get()));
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
