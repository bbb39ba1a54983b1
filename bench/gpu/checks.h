// The parts of `kvtier-bench gpu` that pass or fail. Each starts the rig's daemon, and on success
// returns a line for the report that says what it saw.
#pragma once

#include <string>

#include "bench/gpu/options.h"
#include "bench/gpu/rig.h"

namespace kvtier::bench {

// sharing.cc
absl::StatusOr<std::string> CheckRoundTrip(Rig& rig, const GpuOptions& options);
absl::StatusOr<std::string> CheckLayers(Rig& rig, const GpuOptions& options);
absl::StatusOr<std::string> CheckGpuTier(Rig& rig, const GpuOptions& options);
absl::StatusOr<std::string> CheckSsdAfterKill(Rig& rig, const GpuOptions& options);

// faults.cc
absl::StatusOr<std::string> CheckKilledDaemon(Rig& rig, const GpuOptions& options);
absl::StatusOr<std::string> CheckStoppedDaemon(Rig& rig, const GpuOptions& options);
// `victim` is the command of a process that calls TransferUntilKilled on the rig's directory.
absl::StatusOr<std::string> CheckKilledWorker(Rig& rig, const GpuOptions& options,
                                              const std::vector<std::string>& victim);
absl::Status TransferUntilKilled(const Rig& rig, const GpuOptions& options);

// Loads the prompt until it has been promoted to the GPU tier.
absl::Status Promote(Engine& engine, const Prompt& prompt);

}  // namespace kvtier::bench
