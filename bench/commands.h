// The commands of kvtier-bench. Each function adds a command's flags, and returns what runs the
// command once they have been parsed.
#pragma once

#include <functional>

#include "base/command_line.h"

namespace kvtier::bench {

// Gives the exit code.
using Runner = std::function<int()>;

Runner DefineReplay(Command command);
Runner DefineSimulate(Command command);
Runner DefineFleet(Command command);
Runner DefineSpeed(Command command);
Runner DefineGpu(Command command);
Runner DefineGate(Command command);
Runner DefineScale(Command command);
Runner DefineDemo(Command command);

}  // namespace kvtier::bench
