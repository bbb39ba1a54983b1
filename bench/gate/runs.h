// One run: a fresh directory, an arm's daemon, and requests.
#pragma once

#include "bench/gate/arm_daemon.h"
#include "bench/gate/engine.h"

namespace kvtier::bench::gate {

// Fills in `run`, which names its trial and arm, and leaves nothing behind in `scratch`. What goes
// wrong is recorded in the run. The cold arm ignores `daemon`.
void Perform(const Cell& cell, Engine& engine, DaemonSpec daemon, const TempDir& scratch, Run& run);

// The arms of one repeat. Every second repeat reverses the one before, so that of any two arms each
// goes first equally often, and the others rotate.
std::array<Arm, kArms.size()> OrderOf(uint64_t repeat);

}  // namespace kvtier::bench::gate
