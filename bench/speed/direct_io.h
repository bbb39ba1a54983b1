// The baselines for the SSD tier: O_DIRECT through io_uring from the start of a file, in calls of
// 1 MiB at depth 32. They share no code with the daemon.
#pragma once

#include <span>
#include <string>

#include "absl/status/status.h"

namespace kvtier::bench {

absl::Status ReadDirectly(const std::string& path, std::span<std::byte> out);
// Overwrites the file in place, or creates it, and syncs once at the end.
absl::Status WriteDirectly(const std::string& path, std::span<std::byte> in);

}  // namespace kvtier::bench
