#pragma once

#include <string>

#include "base/command_line.h"
#include "bench/harness/trace.h"

namespace kvtier::bench {

// The arguments that name a trace and say how to read it.
struct TraceFlags {
  void AddTo(Command& command, Command::Need need);
  absl::StatusOr<Trace> Read(TraceFacts& facts) const;

  std::string path;
  uint64_t block_tokens = 0;  // Zero for the trace's own.
  std::string time_unit = "ms";
  uint64_t requests = 0;  // Zero for all.
};

}  // namespace kvtier::bench
