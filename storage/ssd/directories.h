#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "base/posix.h"
#include "storage/ssd/manifest.h"
#include "storage/ssd/ssd_config.h"

namespace kvtier {

inline constexpr const char* kDataFileName = "kvtier.data";
inline constexpr const char* kIndexFileName = "kvtier.index";

inline constexpr const char* kDamagedIndexFileName = "kvtier.index.damaged";

// A store's directories, locked against other daemons for as long as this lives.
struct Directories {
  // The mistakes in `config`: a directory that holds other files or a newer format, belongs to a
  // store of another number of directories or, with `mind_locks`, is locked. A disk that fails is
  // no mistake. Changes nothing.
  static std::vector<absl::Status> Refusals(const SsdConfig& config, bool mind_locks);
  // Creates directories that are missing, and leaves untouched those that Refusals names. If the
  // manifests do not form one whole store, the directories are emptied and a new store begins.
  static absl::StatusOr<Directories> Open(const SsdConfig& config);

  // Fails unless each directory still has this store's manifest.
  absl::Status CheckManifests() const;

  // In the store's own order, whatever the configuration's. The first holds the index.
  std::vector<std::filesystem::path> paths;
  Manifest manifest;
  // Why stored data had to be discarded, if it was.
  std::string warning;
  std::vector<UniqueFd> locks;
};

// Which file a path leads to. While that file is open, no other can get its numbers.
struct FileState {
  static absl::StatusOr<FileState> Of(const std::filesystem::path& path);
  // Fails unless `path` leads to this file, and the file is no shorter.
  absl::Status CheckStillAt(const std::filesystem::path& path) const;

  dev_t device = 0;
  ino_t inode = 0;
  Bytes size;
};

// Fails if `directory` has no store and lies below a mount point that `fstab` lists but that has
// nothing mounted on it. A store begun there would fill the wrong disk.
absl::Status CheckMounted(const std::string& directory, const char* fstab = "/etc/fstab");

// Whether `path` is `ancestor` or lies below it, going by their names alone.
bool IsWithin(const std::filesystem::path& path, const std::filesystem::path& ancestor);

// As du counts it; zero for a file that is missing.
Bytes AllocatedSize(const std::filesystem::path& path);

// What an unprivileged user may still allocate on the file system that holds `fd`.
absl::StatusOr<Bytes> FreeSpace(int fd);

}  // namespace kvtier
