#pragma once

#include <string>
#include <vector>

#include "bench/harness/process.h"
#include "client/admin.h"

namespace kvtier::bench {

// A kvtierd in a child process, and a connection to its Admin service.
struct DaemonProcess {
  // Returns once the daemon answers. Its metrics are off unless `flags` turn them on. `launcher` is
  // a command that runs the binary, such as env or unshare.
  static absl::StatusOr<DaemonProcess> Start(const std::string& runtime_dir,
                                             const std::vector<std::string>& flags,
                                             const std::string& binary = ProgramPath("kvtierd"),
                                             const std::vector<std::string>& launcher = {});

  // Waits until the daemon has allocated its RAM tier, and gives its status then.
  absl::StatusOr<v1::StatusReply> AwaitIdle() const;

  Process process;
  Admin admin;
};

// What the SSD tier has written, less its index.
Bytes SegmentBytesWritten(const v1::StatusReply& status);

// A size as the value of a flag such as --ram.
std::string SizeFlag(Bytes size);

}  // namespace kvtier::bench
