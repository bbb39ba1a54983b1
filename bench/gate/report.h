// The two parts of a gate's report.md, in Markdown.
#pragma once

#include <string>

#include "bench/gate/verdict.h"

namespace kvtier::bench::gate {

// The verdict, a row for each cell, and the hashes that identify the run.
std::string Summary(const Samples& samples, const Verdict& verdict);
// A section for each cell that ran, with its workload and every metric of every arm.
std::string CellDetails(const Samples& samples);

}  // namespace kvtier::bench::gate
