#pragma once

#include <string>

#include "bench/gate/verdict.h"

namespace kvtier::bench::gate {

// The verdict, a row for each cell, and the hashes.
std::string ToMarkdown(const Samples& samples, const Verdict& verdict);
// All of that with charts and every metric, in one page that loads nothing and has no script.
std::string ToHtml(const Samples& samples, const Verdict& verdict);

}  // namespace kvtier::bench::gate
