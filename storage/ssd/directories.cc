#include "storage/ssd/directories.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/statvfs.h>

#include <map>

#include "base/errors.h"
#include "base/size_text.h"
#include "base/text.h"

namespace kvtier {
namespace {

namespace fs = std::filesystem;

struct Contents {
  std::vector<fs::path> files;
  Bytes allocated;
  std::optional<Manifest> manifest;
};

absl::StatusOr<UniqueFd> CreateAndLock(const fs::path& path) {
  std::error_code error;
  if (fs::create_directories(path, error)) fs::permissions(path, fs::perms::owner_all, error);
  if (error) return SystemError(error.value(), "cannot create --ssd-dir {}", path.string());
  UniqueFd fd(open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (!fd.valid()) return SystemError(errno, "cannot open --ssd-dir {}", path.string());
  if (flock(fd.get(), LOCK_EX | LOCK_NB) == 0) return fd;
  if (errno != EWOULDBLOCK) return SystemError(errno, "cannot lock --ssd-dir {}", path.string());
  return Error(Code::kFailedPrecondition,
               "--ssd-dir {} is held by another kvtierd, or named twice; stop that daemon or "
               "choose another directory",
               path.string());
}

absl::StatusOr<Contents> Inspect(const fs::path& path) {
  Contents contents;
  KVTIER_ASSIGN_OR_RETURN(contents.manifest, ReadManifest(path));
  std::error_code error;
  for (const fs::directory_entry& entry : fs::directory_iterator(path, error)) {
    const std::string name = entry.path().filename();
    if (name == kDataFileName || name.starts_with(kIndexFileName) ||
        name.starts_with("kvtier.manifest")) {
      contents.allocated += AllocatedSize(entry.path());
      contents.files.push_back(entry.path());
    } else if (name == "kvtierd.lock") {
      return Invalid("--ssd-dir {} is a --runtime-dir; they must be different directories",
                     path.string());
    } else if (!contents.manifest && name != "lost+found") {
      return Error(Code::kFailedPrecondition,
                   "--ssd-dir {} holds {}, which is not kvtier's; choose an empty or new directory",
                   path.string(), Quoted(name));
    }
  }
  if (error) return SystemError(error.value(), "cannot list --ssd-dir {}", path.string());
  return contents;
}

// Only a new store is refused: a disk that others have filled since must not stop a restart.
absl::Status CheckRoom(const SsdConfig& config, const std::vector<UniqueFd>& fds,
                       const std::vector<Contents>& contents) {
  std::map<dev_t, std::pair<Bytes, Bytes>> needed_and_owned;
  for (size_t i = 0; i < fds.size(); ++i) {
    struct stat info {};
    if (fstat(fds[i].get(), &info) != 0)
      return SystemError(errno, "cannot inspect {}", config.directories[i]);
    auto& [needed, owned] = needed_and_owned[info.st_dev];
    needed += config.budget / fds.size();
    owned += contents[i].allocated;
    KVTIER_ASSIGN_OR_RETURN(const Bytes free, FreeSpace(fds[i].get()));
    if (!contents[i].manifest && needed + config.min_free > free + owned) {
      return Invalid(
          "--ssd {} is more than the {} free in {}, less --min-free {}; lower it or choose another "
          "--ssd-dir",
          FormatSize(config.budget), FormatSize(free + owned), config.directories[i],
          FormatSize(config.min_free));
    }
  }
  return absl::OkStatus();
}

// A forgotten flag must not cost the stored segments.
absl::Status CheckNothingIsLostByMistake(const SsdConfig& config,
                                         const std::vector<Contents>& contents) {
  Bytes stored;
  for (size_t i = 0; i < contents.size(); ++i) {
    if (!contents[i].manifest) continue;
    stored += contents[i].allocated;
    if (contents[i].manifest->directory_count == contents.size()) continue;
    return Error(Code::kFailedPrecondition,
                 "--ssd-dir {} belongs to a store of {} directories, but {} are named; name them "
                 "all, or empty it to begin anew",
                 config.directories[i], contents[i].manifest->directory_count, contents.size());
  }
  if (config.may_shrink || stored <= config.budget) return absl::OkStatus();
  return Error(
      Code::kFailedPrecondition,
      "--ssd-dir {} holds {}, more than the default --ssd of {}; set --ssd to keep or to shrink it",
      config.directories.front(), FormatSize(stored), FormatSize(config.budget));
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

absl::StatusOr<Directories> Directories::Open(const SsdConfig& config) {
  const std::vector<fs::path> paths(config.directories.begin(), config.directories.end());
  Directories store;
  std::vector<Contents> contents;
  for (const fs::path& path : paths) {
    KVTIER_ASSIGN_OR_RETURN(store.locks.emplace_back(), CreateAndLock(path));
    KVTIER_ASSIGN_OR_RETURN(contents.emplace_back(), Inspect(path));
  }
  KVTIER_RETURN_IF_ERROR(CheckNothingIsLostByMistake(config, contents));
  KVTIER_RETURN_IF_ERROR(CheckRoom(config, store.locks, contents));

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
