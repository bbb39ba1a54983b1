// The machine that a gate runs on, and its files.
#pragma once

#include <sched.h>

#include <string>

#include "absl/status/statusor.h"
#include "kvtier/units.h"

namespace kvtier::bench::gate {

// A real engine computes on a GPU, which the daemon's threads cannot take from it. To model that on
// CPUs, the engine gets some of this process's CPUs for itself, and all else runs on the rest.
// A GPU takes no interrupts from the disk either, so the engine gets the CPUs that serve the
// fewest.
struct CpuSplit {
  // Both get every CPU if `engine_cpus` is zero, or would leave none.
  static CpuSplit Of(uint64_t engine_cpus);

  cpu_set_t engine;
  cpu_set_t rest;
  uint64_t engine_cpus = 0;  // Zero without a split.
};

// Confines this thread, and the threads and processes that it starts meanwhile.
class CpuScope {
 public:
  explicit CpuScope(const cpu_set_t& cpus);
  ~CpuScope();
  CpuScope(const CpuScope&) = delete;
  CpuScope& operator=(const CpuScope&) = delete;

 private:
  cpu_set_t before_;
};

// Processor, memory and kernel, but no name or path.
std::string DescribeMachine(const CpuSplit& cpus);

// What the kernel could give without swapping, within a container's limit.
Bytes AvailableMemory();

// Also reads a pipe.
absl::StatusOr<std::string> ReadWholeFile(const std::string& path);

}  // namespace kvtier::bench::gate
