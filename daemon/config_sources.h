// Finds the settings' values in a file and in the environment.
#pragma once

#include <string>

#include "daemon/config.h"

namespace kvtier::daemon {

// Each overrides what `config.given` has, and goes on past a problem.
void ReadFile(const std::string& path, Config& config, Problems& problems);
// A KVTIER_ variable that nearly spells a setting is a problem, and any other unknown one a
// warning.
void ReadEnvironment(Config& config, Problems& problems);

}  // namespace kvtier::daemon
