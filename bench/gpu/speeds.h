// The GPU's speeds, for `kvtier-bench gpu` and `speed`. Each function starts the rig's daemon, adds
// what it has measured, and ends by comparing every byte of a restore.
#pragma once

#include <span>

#include "bench/gpu/options.h"
#include "bench/gpu/results.h"
#include "bench/gpu/rig.h"
#include "bench/speed/pairs.h"

namespace kvtier::bench {

struct GpuSpeeds {
  // The same results in both commands' forms.
  std::vector<Figure> figures;
  std::vector<Comparison> comparisons;
};

// Restores and publishes, and restores layer by layer at the usual piece size.
absl::Status MeasureCopies(Rig& rig, const GpuOptions& options, std::span<const Bytes> pieces,
                           GpuSpeeds& speeds);
absl::Status MeasureGpuTier(Rig& rig, const GpuOptions& options, GpuSpeeds& speeds);
absl::Status MeasureNeighbour(Rig& rig, const GpuOptions& options, GpuSpeeds& speeds);

}  // namespace kvtier::bench
