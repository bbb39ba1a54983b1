// The parts of `kvtier-bench gpu`. A part is one check or measurement, in one set-up of the daemon
// and the engine.
#pragma once

#include <string>
#include <vector>

#include "bench/gpu/options.h"
#include "bench/gpu/results.h"

namespace kvtier::bench {

// In the order in which they run, without the machine's part.
std::vector<std::string> PartNames();

// The command line that calls RunPart in a new process.
std::vector<std::string> CommandFor(std::string_view name, const std::string& dir,
                                    const GpuOptions& options);

// Runs a part in this process, which must have no children. `dir` is an empty directory.
PartResult RunPart(const std::string& name, const std::string& dir, const GpuOptions& options);

// A part's name with this after it names the worker that the part kills.
inline constexpr std::string_view kVictimSuffix = "-victim";
// Returns only with an error.
absl::Status RunVictim(std::string_view part, const std::string& dir, const GpuOptions& options);

}  // namespace kvtier::bench
