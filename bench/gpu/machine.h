#pragma once

#include "bench/gpu/results.h"

namespace kvtier::bench {

// What a bug report needs, and nothing that names the host or its user. It makes no context.
PartResult DescribeMachine();

}  // namespace kvtier::bench
