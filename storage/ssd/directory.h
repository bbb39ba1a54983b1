#pragma once

#include <filesystem>
#include <string>

#include "base/posix.h"
#include "storage/ssd/manifest.h"

namespace kvtier {

inline constexpr const char* kDataFileName = "kvtier.data";
inline constexpr const char* kIndexFileName = "kvtier.index";
inline constexpr const char* kDamagedIndexFileName = "kvtier.index.damaged";
// Made when a striped store is converted, and about to replace the index; see unstripe.h.
inline constexpr const char* kOwnIndexFileName = "kvtier.index.own";

// A store's directory, locked against other daemons for as long as this lives.
struct Directory {
  // Fails if naming `path` is a mistake: it holds other files or a newer format or, with
  // `mind_locks`, is locked. A disk that fails is no mistake. Changes nothing.
  static absl::Status Refusal(const std::string& path, bool mind_locks);
  // Creates the directory if it is missing, and leaves it untouched if Refusal would fail. Without
  // a valid manifest, the directory is emptied and a new store begins; but not on a disk that is
  // smaller than `least_disk_size`, which cannot be the disk that was meant.
  static absl::StatusOr<Directory> Open(const std::string& path, Bytes least_disk_size = {});

  // Fails unless the directory still has this store's manifest.
  absl::Status CheckManifest() const;

  std::filesystem::path path;
  Manifest manifest;
  bool was_emptied = false;
  UniqueFd lock;
};

// Gives kAlreadyExists if someone else holds the lock.
absl::StatusOr<UniqueFd> LockDirectory(const std::filesystem::path& path);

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
