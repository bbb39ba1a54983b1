#pragma once

#include <string>

#include "daemon/config.h"

namespace kvtier::daemon {

// Catches mistyped directory settings. The daemon creates a missing directory, so "$HOME/cache" in
// a TOML file would silently create one named "$HOME". This refuses what looks like a variable, a
// list, a pattern, a URL or an on/off value, and a relative path in the file, and says what to
// write instead. An odd name is accepted if the directory already exists.
absl::Status CheckPathSpelling(const std::string& path, const Setting& setting, const Given& given);

}  // namespace kvtier::daemon
