#include "storage/ssd/directories.h"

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

// A disk that is too small for a chosen budget is not the one that was meant.
absl::Status CheckDiskSize(const fs::path& path, const SsdConfig& config) {
  std::error_code error;
  const Bytes size(fs::space(NearestExisting(path), error).capacity);
  if (!config.may_shrink || error || config.budget / config.directories.size() <= size ||
      ReadManifest(path).value_or(std::nullopt))
    return absl::OkStatus();
  return Error(Code::kUnavailable, "{} lies on a disk of only {}; is its own disk mounted?",
               path.string(), FormatSize(size));
}

// A forgotten flag must not cost the stored segments.
absl::Status CheckNothingIsLostByMistake(const SsdConfig& config,
                                         const std::vector<Contents>& contents) {
  for (size_t i = 0; i < contents.size(); ++i) {
    if (!contents[i].manifest) continue;
    if (contents[i].manifest->directory_count == contents.size()) continue;
    return Error(Code::kFailedPrecondition,
                 "--ssd-dir {} belongs to a store of {} directories, but {} are named; name them "
                 "all, or empty it to begin anew",
                 config.directories[i], contents[i].manifest->directory_count, contents.size());
  }
  return absl::OkStatus();
}

// The paths in their stored order, or nothing if they are not exactly one store.
std::vector<fs::path> StoredOrder(const std::vector<fs::path>& paths,
                                  const std::vector<Contents>& contents) {
  std::vector<fs::path> order(paths.size());
  for (size_t i = 0; i < paths.size(); ++i) {
    const std::optional<Manifest>& manifest = contents[i].manifest;
    if (!manifest || manifest->store_id != contents[0].manifest->store_id ||
        manifest->directory_count != paths.size() || manifest->directory_number >= paths.size() ||
        !order[manifest->directory_number].empty()) {
      return {};
    }
    order[manifest->directory_number] = paths[i];
  }
  return order;
}

absl::Status BeginStore(const std::vector<Contents>& contents, Directories& store) {
  store.manifest = {.store_id = RandomBytes(kStoreIdBytes),
                    .directory_count = static_cast<uint32_t>(store.paths.size())};
  for (uint32_t i = 0; i < store.paths.size(); ++i) {
    for (const fs::path& file : contents[i].files) {
      store.warning =
          "the SSD tier starts empty: a manifest is missing, damaged or from another store";
      std::error_code error;
      fs::remove(file, error);
      if (error) return SystemError(error.value(), "cannot remove {}", file.string());
    }
    Manifest manifest = store.manifest;
    manifest.directory_number = i;
    KVTIER_RETURN_IF_ERROR(WriteManifest(store.paths[i], manifest));
  }
  return absl::OkStatus();
}

}  // namespace

std::vector<absl::Status> Directories::Refusals(const SsdConfig& config, bool mind_locks) {
  std::vector<absl::Status> refusals;
  std::vector<Contents> contents;
  for (const std::string& path : config.directories) {
    if (const absl::Status lock = mind_locks ? LockDirectory(path).status() : absl::OkStatus();
        absl::IsAlreadyExists(lock))
      refusals.push_back(lock);
    const absl::StatusOr<Contents> found = Inspect(path);
    if (!found.ok() && !absl::IsUnavailable(found.status())) refusals.push_back(found.status());
    contents.push_back(found.value_or(Contents()));
  }
  if (absl::Status loss = CheckNothingIsLostByMistake(config, contents); !loss.ok())
    refusals.push_back(std::move(loss));
  return refusals;
}

absl::StatusOr<Directories> Directories::Open(const SsdConfig& config) {
  const std::vector<fs::path> paths(config.directories.begin(), config.directories.end());
  Directories store;
  std::vector<Contents> contents;
  for (const fs::path& path : paths) {
    KVTIER_RETURN_IF_ERROR(CheckMounted(path));
    KVTIER_RETURN_IF_ERROR(CheckDiskSize(path, config));
    KVTIER_RETURN_IF_ERROR(CreatePrivateDirectory(path));
    KVTIER_ASSIGN_OR_RETURN(store.locks.emplace_back(), LockDirectory(path));
    KVTIER_ASSIGN_OR_RETURN(contents.emplace_back(), Inspect(path));
  }
  KVTIER_RETURN_IF_ERROR(CheckNothingIsLostByMistake(config, contents));

  store.paths = StoredOrder(paths, contents);
  if (store.paths.empty()) {
    store.paths = paths;
    KVTIER_RETURN_IF_ERROR(BeginStore(contents, store));
    return store;
  }
  for (const Contents& found : contents) {
    if (found.manifest->directory_number == 0) store.manifest = *found.manifest;
  }
  return store;
}

absl::Status Directories::CheckManifests() const {
  for (const fs::path& path : paths) {
    KVTIER_ASSIGN_OR_RETURN(const std::optional<Manifest> found, ReadManifest(path));
    if (!found || found->store_id != manifest.store_id)
      return Error(Code::kDataLoss, "the manifest in {} was deleted or replaced", path.string());
  }
  return absl::OkStatus();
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
