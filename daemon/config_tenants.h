#pragma once

#include <toml++/toml.h>

#include "daemon/config.h"

namespace kvtier::daemon {

// Reads the [tenants.NAME] tables of the file at `path` into Config::quotas and Config::bindings.
void ReadTenants(const toml::node& tenants, const std::string& path, Config& config,
                 Problems& problems);

}  // namespace kvtier::daemon
