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

// The NVIDIA devices in /dev, on each of which the daemon may come to have a context.
size_t VisibleGpus();

// Each lowers a default that is too large, and refuses a chosen size that cannot be had. FitRam
// makes room for all that the daemon keeps beside the RAM tier, and so fits --max-segments too.
absl::Status FitRam(const std::optional<MemoryLimit>& cgroup, size_t gpus, Config& config);
// A disk that is full, read-only, missing or hung gives only a warning.
absl::Status FitSsd(Config& config);

}  // namespace kvtier::daemon
