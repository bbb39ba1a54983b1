#pragma once

#include <string>

#include "base/command_line.h"
#include "bench/gpu/options.h"
#include "bench/gpu/results.h"

namespace kvtier::bench {

// `kvtier-bench gpu`; docs/operating/gpu-check.md describes it. This process never calls the
// driver: each part runs in a process of its own, so that a hang or a crash costs only that part.
class GpuCommand {
 public:
  explicit GpuCommand(Command& program);

  bool chosen() const { return command_.chosen(); }
  // Gives the exit code.
  int Run() const;

 private:
  int RunPartHere() const;
  absl::StatusOr<PartResult> Supervise(const std::string& part) const;

  Command command_;
  GpuOptions options_;
  std::string dir_;
  std::string only_;
  std::string part_;
  uint64_t limit_seconds_ = 60;
  bool json_ = false;
};

}  // namespace kvtier::bench
