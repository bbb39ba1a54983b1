// The result of `kvtier-bench speed`, as text for people and as JSON for programs.
#pragma once

#include <string>

#include "bench/speed/speed.h"

namespace kvtier::bench {

std::string ToText(const SpeedReport& report);
std::string ToJson(const SpeedReport& report);

}  // namespace kvtier::bench
