// Carries out a plan on this machine.
#pragma once

#include <ostream>
#include <string>
#include <vector>

#include "bench/gate/runs.h"

namespace kvtier::bench::gate {

struct ExperimentOptions {
  std::string plan_path;
  std::string scratch_parent;      // Empty for the default of TempDir.
  std::string python;              // Empty for the build's own environment, or else python3.
  std::string inputs;              // Where models and traces lie. Empty for beside the plan.
  uint64_t repeats = 0;            // Zero for the plan's.
  std::vector<std::string> cells;  // Empty for all.
};

class Experiment {
 public:
  // Refuses a bad plan, one that does not fit this machine, and an arm whose daemon does not start.
  static absl::StatusOr<Experiment> Prepare(const ExperimentOptions& options);

  // Writes each line of the samples as soon as it is known, and its progress to standard error.
  // After an interrupt it returns early, with what it has written still valid.
  void Run(std::ostream& samples) const;

 private:
  Experiment(ExperimentOptions options, TempDir scratch)
      : options_(std::move(options)), scratch_(std::move(scratch)) {}

  bool IsChosen(const Cell& cell) const;
  std::string BesidePlan(const std::string& path) const;
  std::string InputPath(const std::string& path) const;
  absl::StatusOr<Workload> WorkloadOf(const Cell& cell) const;
  DaemonSpec DaemonOf(Arm arm, Bytes ram, Bytes ssd) const;
  absl::Status CheckFits(const Cell& cell) const;
  absl::Status CheckArm(Arm arm);
  absl::StatusOr<std::unique_ptr<Engine>> StartEngine(
      Cell cell, const absl::StatusOr<Workload>& workload) const;
  void RunCell(const Cell& cell, std::ostream& samples) const;

  ExperimentOptions options_;
  TempDir scratch_;
  Header header_;
  Plan plan_;
  CpuSplit cpus_;
};

}  // namespace kvtier::bench::gate
