// What a start would refuse although each setting is valid. Nothing here changes a file.
#pragma once

#include "daemon/config.h"

namespace kvtier::daemon {

// The mistakes in the SSD directories; see Directories::Refusals. A hung disk shows none.
Problems SsdRefusals(const SsdConfig& config, bool mind_locks);

// All of them, for --check-config. A daemon that runs in the runtime directory is taken to be the
// one that these settings are for, so what it holds does not count as taken.
Problems StartRefusals(Config& config);

}  // namespace kvtier::daemon
