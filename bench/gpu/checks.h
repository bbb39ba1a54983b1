// The parts of `kvtier-bench gpu`. A part is one check or measurement, in one set-up of the daemon
// and the engine.
#pragma once

#include <span>
#include <string>

#include "bench/gpu/results.h"
#include "bench/gpu/rig.h"
#include "bench/speed/pairs.h"

namespace kvtier::bench {

// parts.cc
// In the order in which they run, without the machine's part.
std::vector<std::string> PartNames();
// The command line that calls RunPart in a new process.
std::vector<std::string> CommandFor(const std::string& name, const std::string& dir,
                                    const GpuOptions& options);
// Runs a part in this process, which must have no children. `dir` is an empty directory.
PartResult RunPart(const std::string& name, const std::string& dir, const GpuOptions& options);

// machine.cc: what a bug report needs, and nothing that names the host or its user. It makes no
// context.
PartResult DescribeMachine();

// sharing.cc and faults.cc: each check starts the rig's daemon, and on success returns a line for
// the report that says what it saw.
absl::StatusOr<std::string> CheckRoundTrip(Rig& rig, const GpuOptions& options);
absl::StatusOr<std::string> CheckLayers(Rig& rig, const GpuOptions& options);
absl::StatusOr<std::string> CheckGpuTier(Rig& rig, const GpuOptions& options);
absl::StatusOr<std::string> CheckSsdAfterKill(Rig& rig, const GpuOptions& options);
absl::StatusOr<std::string> CheckSignalledDaemon(Rig& rig, const GpuOptions& options, int signal);
// `victim` names a part that calls TransferUntilKilled, which returns only with an error.
absl::StatusOr<std::string> CheckKilledWorker(Rig& rig, const GpuOptions& options,
                                              const std::string& victim);
absl::Status TransferUntilKilled(const Rig& rig, const GpuOptions& options);
// Loads the prompt until it has been promoted to the GPU tier.
absl::Status Promote(Engine& engine, const Prompt& prompt);

// The same results in the forms of `kvtier-bench gpu` and of `speed`.
struct GpuSpeeds {
  std::vector<Figure> figures;
  std::vector<Comparison> comparisons;
};

// speeds.cc: each starts the rig's daemon, adds what it has measured, and ends by
// comparing every byte of a restore. The copies are restores and publishes, and restores layer by
// layer at the usual piece size.
absl::Status MeasureCopies(Rig& rig, const GpuOptions& options, std::span<const Bytes> pieces,
                           GpuSpeeds& speeds);
absl::Status MeasureGpuTier(Rig& rig, const GpuOptions& options, GpuSpeeds& speeds);
absl::Status MeasureNeighbour(Rig& rig, const GpuOptions& options, GpuSpeeds& speeds);

// decoder.cc: stands in for decoding, which is bound by memory: for each layer, a kernel that fills
// the GPU and streams a share of the "weights"; then a wait for the step's result. Like a model, it
// reads nothing across the bus. The function makes one step, which streams `weights`, or less where
// that would take over 5 ms.
absl::StatusOr<std::function<absl::Status()>> MakeDecodeStep(const gpu::Device& device,
                                                             Bytes weights);

}  // namespace kvtier::bench
