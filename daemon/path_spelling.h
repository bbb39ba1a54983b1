#pragma once

#include <string>

#include "daemon/config.h"

namespace kvtier::daemon {

// The daemon creates a directory that is missing, so a path that was meant otherwise would put data
// in a strange place without a word. This refuses what looks like a variable, a list, a pattern, a
// URL or a switch, and a relative path in a file, and says how to write it. Odd names pass if they
// exist already.
absl::Status CheckPathSpelling(const std::string& path, const Setting& setting, const Given& given);

}  // namespace kvtier::daemon
