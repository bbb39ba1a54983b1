#pragma once

#include <cstdint>
#include <functional>
#include <string>

#include "client/admin.h"

namespace kvtier {

// The room for a frame. It is unlimited in a pipe or a file.
struct Screen {
  size_t columns = SIZE_MAX;
  size_t lines = SIZE_MAX;
};

struct LiveOptions {
  std::string runtime_dir;
  bool json = false;
  uint64_t interval_seconds = 1;
  uint64_t frames = 0;  // Zero for no limit.
};

// Prints a frame at each interval, through the daemon's restarts: on a terminal over the last one,
// and otherwise after it. It changes none of the terminal's modes, so no signal can leave one set.
// Fails if the output does, or if the last of a limited number of frames does.
absl::Status ShowLive(const LiveOptions& options,
                      const std::function<absl::StatusOr<std::string>(const Admin&, Screen)>& draw);

}  // namespace kvtier
