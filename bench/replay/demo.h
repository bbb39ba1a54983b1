#pragma once

#include "absl/status/status.h"

namespace kvtier::bench {

// Serves generated conversations through a daemon of its own, kills it, starts it again, and prints
// what each tier served. Fails if a byte is wrong or the restart loses anything.
absl::Status RunDemo();

}  // namespace kvtier::bench
