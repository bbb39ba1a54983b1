// Holds the configured sizes against what this machine has. Nothing here changes a file.
#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "daemon/config.h"

namespace kvtier::daemon {

struct MemoryLimit {
  Bytes size;
  std::string file;  // That sets it.
};

// The tightest limit on this process's cgroup and its ancestors, in cgroup v2 (memory.high
// included) or v1. /proc and /sys are looked for in `root`.
std::optional<MemoryLimit> CgroupMemoryLimit(const std::filesystem::path& root = "/");

// Each lowers a default size that is too large, and refuses a chosen one that cannot be had.
absl::Status FitRam(const std::optional<MemoryLimit>& cgroup, Config& config);
// A disk's state gives kFailedPrecondition, since it may change.
absl::Status FitSsd(Config& config);

}  // namespace kvtier::daemon
