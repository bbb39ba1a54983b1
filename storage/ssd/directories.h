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
  // Creates directories that are missing. Refuses, untouched, one that is locked, holds other files
  // or a newer format, belongs to a store of another number of directories, or is new and has no
  // room for the budget. If the manifests do not form one whole store, the directories are emptied
  // and a new store begins.
  static absl::StatusOr<Directories> Open(const SsdConfig& config);

  // In the store's own order, whatever the configuration's. The first holds the index.
  std::vector<std::filesystem::path> paths;
  Manifest manifest;
  // Why stored data had to be discarded, if it was.
  std::string warning;
  std::vector<UniqueFd> locks;
};

// As du counts it; zero for a file that is missing.
Bytes AllocatedSize(const std::filesystem::path& path);

// What an unprivileged user may still allocate on the file system that holds `fd`.
absl::StatusOr<Bytes> FreeSpace(int fd);

}  // namespace kvtier
