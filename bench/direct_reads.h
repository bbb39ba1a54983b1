#pragma once

#include <span>
#include <string>

#include "absl/status/status.h"

namespace kvtier::bench {

// The baseline for SSD restores: fills `out` from the start of the file with O_DIRECT reads through
// io_uring, at the daemon's size and depth. It shares no other code with the daemon.
absl::Status ReadDirectly(const std::string& path, std::span<std::byte> out);

}  // namespace kvtier::bench
