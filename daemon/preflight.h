// Finds why the daemon would refuse to start even though each setting is valid. Changes no file.
#pragma once

#include "daemon/config.h"

namespace kvtier::daemon {

// The problems with the SSD directories; see Directory::Refusal. With `mind_locks`, a directory
// that another process has locked is a problem. Returns no problems if a disk hangs.
Problems SsdRefusals(const SsdConfig& config, bool mind_locks);

// Every such problem, for --check-config. If a daemon already runs in the runtime directory, the
// settings are assumed to be meant for it, so its locks and its port are not reported as taken.
Problems StartRefusals(Config& config);

}  // namespace kvtier::daemon
