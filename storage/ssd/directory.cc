#include "storage/ssd/directory.h"

#include <fcntl.h>
#include <mntent.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/statvfs.h>

#include <array>
#include <memory>
#include <set>

#include "base/errors.h"
#include "base/size_text.h"
#include "base/text.h"
#include "storage/small_file.h"

namespace kvtier {
namespace {

namespace fs = std::filesystem;

struct Contents {
  std::vector<fs::path> files;
  std::optional<Manifest> manifest;
};

// Only a failure of the disk gives kUnavailable.
absl::StatusOr<Contents> Inspect(const fs::path& path) {
  Contents contents;
  KVTIER_ASSIGN_OR_RETURN(contents.manifest, ReadManifest(path));
  std::string foreign;
  std::error_code error;
  for (fs::directory_iterator next(path, error); next != fs::directory_iterator();
       next.increment(error)) {
    const std::string name = next->path().filename();
    if (name == kDataFileName || name.starts_with(kIndexFileName) ||
        name.starts_with("kvtier.manifest")) {
      contents.files.push_back(next->path());
    } else if (name == "kvtierd.lock") {
      return Invalid("--ssd-dir {} is a --runtime-dir; they must be different directories",
                     path.string());
    } else if (name != "lost+found" && !name.starts_with("generations-")) {
      foreign = name;
    }
  }
  if (error)
    return Error(Code::kUnavailable, "cannot list --ssd-dir {}: {}", path.string(),
                 error.message());
  if (foreign.empty() || !contents.files.empty()) return contents;
  return Error(Code::kFailedPrecondition,
               "--ssd-dir {} holds {}, which is not kvtier's; choose an empty or new directory",
               path.string(), Quoted(foreign));
}

// Those of a table like /etc/fstab that lie above `path`.
std::set<fs::path> MountPointsAbove(const fs::path& path, const char* table) {
  std::set<fs::path> found;
  const std::unique_ptr<FILE, int (*)(FILE*)> file(setmntent(table, "re"), endmntent);
  std::array<char, 8192> strings{};
  for (mntent entry{};
       file && getmntent_r(file.get(), &entry, strings.data(), strings.size()) != nullptr;) {
    std::error_code ignored;
    const fs::path point = entry.mnt_dir;
    if (point.is_absolute() && point.has_relative_path() && IsWithin(path, point))
      found.insert(fs::weakly_canonical(point / ".", ignored) / "");
  }
  return found;
}

absl::Status CheckDiskSize(const fs::path& path, Bytes least) {
  std::error_code error;
  const Bytes size(fs::space(NearestExisting(path), error).capacity);
  if (error || least <= size || ReadManifest(path).value_or(std::nullopt)) return absl::OkStatus();
  return Error(Code::kUnavailable, "{} lies on a disk of only {}; is its own disk mounted?",
               path.string(), FormatSize(size));
}

// The manifest's new version comes first, so that an older daemon refuses the directory instead of
// taking the upgraded index for a damaged one.
absl::Status FinishUpgrade(const fs::path& path, const Manifest& manifest) {
  if (manifest.directory_count > 1)
    return Error(Code::kUnavailable, "{} is a part of a striped store", path.string());
  if (manifest.version < kFormatVersion) KVTIER_RETURN_IF_ERROR(WriteManifest(path, manifest));
  if (!FileState::Of(path / kOwnIndexFileName).ok()) return absl::OkStatus();
  std::remove(((path / kIndexFileName).string() + "-wal").c_str());
  return RenameDurably(path / kOwnIndexFileName, path / kIndexFileName);
}

}  // namespace

absl::StatusOr<UniqueFd> LockDirectory(const fs::path& path) {
  UniqueFd fd(open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (!fd.valid()) return SystemError(errno, "cannot open --ssd-dir {}", path.string());
  if (flock(fd.get(), LOCK_EX | LOCK_NB) == 0) return fd;
  if (errno != EWOULDBLOCK) return SystemError(errno, "cannot lock --ssd-dir {}", path.string());
  return Error(Code::kAlreadyExists,
               "--ssd-dir {} is held by another kvtierd, or named twice; stop that daemon or "
               "choose another directory",
               path.string());
}

absl::Status Directory::Refusal(const std::string& path, bool mind_locks) {
  if (absl::Status lock = mind_locks ? LockDirectory(path).status() : absl::OkStatus();
      absl::IsAlreadyExists(lock))
    return lock;
  const absl::Status found = Inspect(path).status();
  return absl::IsUnavailable(found) ? absl::OkStatus() : found;
}

absl::StatusOr<Directory> Directory::Open(const std::string& path, Bytes least_disk_size) {
  KVTIER_RETURN_IF_ERROR(CheckMounted(path));
  KVTIER_RETURN_IF_ERROR(CheckDiskSize(path, least_disk_size));
  KVTIER_RETURN_IF_ERROR(CreatePrivateDirectory(path));
  Directory directory{.path = path};
  KVTIER_ASSIGN_OR_RETURN(directory.lock, LockDirectory(path));
  KVTIER_ASSIGN_OR_RETURN(const Contents contents, Inspect(path));
  if (contents.manifest) {
    directory.manifest = *contents.manifest;
    KVTIER_RETURN_IF_ERROR(FinishUpgrade(path, directory.manifest));
    return directory;
  }
  for (const fs::path& file : contents.files) {
    directory.was_emptied = true;
    std::error_code error;
    fs::remove(file, error);
    if (error) return SystemError(error.value(), "cannot remove {}", file.string());
  }
  directory.manifest.store_id = RandomBytes(kStoreIdBytes);
  KVTIER_RETURN_IF_ERROR(WriteManifest(path, directory.manifest));
  return directory;
}

absl::Status Directory::CheckManifest() const {
  KVTIER_ASSIGN_OR_RETURN(const std::optional<Manifest> found, ReadManifest(path));
  if (found && found->store_id == manifest.store_id) return absl::OkStatus();
  return Error(Code::kDataLoss, "the manifest in {} was deleted or replaced", path.string());
}

absl::StatusOr<FileState> FileState::Of(const fs::path& path) {
  struct stat info {};
  if (stat(path.c_str(), &info) == 0)
    return FileState{info.st_dev, info.st_ino, Bytes(info.st_size)};
  if (errno == ENOENT) return Error(Code::kDataLoss, "{} was deleted", path.string());
  return SystemError(errno, "cannot inspect {}", path.string());
}

absl::Status FileState::CheckStillAt(const fs::path& path) const {
  KVTIER_ASSIGN_OR_RETURN(const FileState now, Of(path));
  if (now.device != device || now.inode != inode)
    return Error(Code::kDataLoss, "{} was replaced", path.string());
  return now.size >= size ? absl::OkStatus()
                          : Error(Code::kDataLoss, "{} was cut short", path.string());
}

absl::Status CheckMounted(const std::string& directory, const char* fstab) {
  std::error_code ignored;
  const fs::path path = fs::weakly_canonical(directory, ignored);
  const std::set<fs::path> mounted = MountPointsAbove(path, "/proc/self/mounts");
  for (const fs::path& point : MountPointsAbove(path, fstab)) {
    if (mounted.contains(point) || ReadManifest(path).value_or(std::nullopt)) continue;
    return Error(Code::kUnavailable, "{} lists a disk for {}, which is not mounted", fstab,
                 point.string());
  }
  return absl::OkStatus();
}

bool IsWithin(const fs::path& path, const fs::path& ancestor) {
  const auto spelt = [](const fs::path& one) {
    std::error_code ignored;
    return (fs::absolute(one, ignored) / "").lexically_normal().string();
  };
  return spelt(path).starts_with(spelt(ancestor));
}

Bytes AllocatedSize(const fs::path& path) {
  struct stat info {};
  return stat(path.c_str(), &info) == 0 ? Bytes(info.st_blocks) * S_BLKSIZE : Bytes(0);
}

absl::StatusOr<Bytes> FreeSpace(int fd) {
  struct statvfs info {};
  if (fstatvfs(fd, &info) != 0) return SystemError(errno, "cannot read the SSD's free space");
  return Bytes(info.f_frsize) * info.f_bavail;
}

}  // namespace kvtier
