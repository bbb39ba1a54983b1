#pragma once

#include <string>

#include "client/admin.h"

namespace kvtier {

struct RecordOptions {
  std::string path = "-";  // Standard output, or a file that does not exist yet.
  std::string model;
  uint64_t seconds = 0;  // Zero for no limit, in both.
  uint64_t requests = 0;
};

// Writes the daemon's requests as a trace, until a limit, SIGINT or SIGTERM.
absl::Status Record(const Admin& admin, const RecordOptions& options);

// Call before any thread starts, so that Record can take those signals.
void BlockStopSignals();

}  // namespace kvtier
