#pragma once

#include "bench/harness/trace_flags.h"
#include "bench/simulate/results.h"

namespace kvtier::bench {

// kvtier-bench simulate: every combination of the workloads, sizes and policies that it is given.
class SimulateCommand {
 public:
  explicit SimulateCommand(Command& program);

  bool chosen() const { return command_.chosen(); }
  // Gives the exit code.
  int Run();

 private:
  absl::Status CheckFlags() const;
  absl::StatusOr<std::vector<Workload>> Workloads() const;
  absl::Status Sweep() const;

  Command command_;
  TraceFlags source_;
  std::vector<std::string> generators_;
  uint64_t seed_ = 1;
  std::vector<Bytes> rams_ = {GiB(16)};
  std::vector<Bytes> ssds_ = {GiB(128)};
  std::vector<std::string> policies_ = {"lru", "benefit"};
  uint64_t bytes_per_token_ = KiB(128).count();
  uint64_t prefill_us_ = 200;
  uint64_t good_ttft_ms_ = 2000;
  SimulatedNode node_;
  std::string plot_;
  bool json_ = false;
};

}  // namespace kvtier::bench
