#pragma once

#include <string>
#include <vector>

#include "bench/harness/process.h"
#include "client/admin.h"

namespace kvtier::bench {

// A real kvtierd that serves.
struct DaemonProcess {
  // Metrics are off unless `flags` turn them on. A `launcher`, such as env, goes before the binary.
  static absl::StatusOr<DaemonProcess> Start(const std::string& runtime_dir,
                                             const std::vector<std::string>& flags,
                                             const std::string& binary = ProgramPath("kvtierd"),
                                             const std::vector<std::string>& launcher = {});

  Process process;
  Admin admin;
};

}  // namespace kvtier::bench
