// Finds the settings' values in a file and in the environment.
#pragma once

#include <string>

#include "daemon/config.h"

namespace kvtier::daemon {

// Both functions overwrite entries of `config.given`, and keep reading after a problem.
void ReadFile(const std::string& path, Config& config, Problems& problems);
// An unknown KVTIER_ variable is a problem if it looks like a misspelt setting, else a warning.
void ReadEnvironment(Config& config, Problems& problems);

}  // namespace kvtier::daemon
