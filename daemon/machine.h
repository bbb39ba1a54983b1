// Checks the configured sizes against this machine's memory and disks. Nothing here changes a file.
#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "daemon/config.h"

namespace kvtier::daemon {

struct MemoryLimit {
  Bytes size;
  std::string file;  // The cgroup file that sets the limit.
};

// The tightest limit on this process's cgroup and its ancestors, in cgroup v2 (memory.high
// included) or v1. /proc and /sys are looked for in `root`.
std::optional<MemoryLimit> CgroupMemoryLimit(const std::filesystem::path& root = "/");

// Counts the NVIDIA devices in /dev. The daemon may need memory for a CUDA context on each.
size_t VisibleGpus();

// FitRam and FitSsd lower a default size that is too large, and refuse such a size if the operator
// chose it. FitRam also counts the daemon's memory outside the RAM tier, so it may lower the
// default of --max-segments, or change the default of --gpu-copy to `host`.
absl::Status FitRam(const std::optional<MemoryLimit>& cgroup, size_t gpus, Config& config);
// A disk that is full, read-only, missing or hung gives only a warning.
absl::Status FitSsd(Config& config);

}  // namespace kvtier::daemon
