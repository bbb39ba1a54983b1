// Which engine is faster for which piece size depends on the GPU and its driver, so it is measured.
#pragma once

#include <vector>

#include "gpu/copy_engines.h"

namespace kvtier::gpu {

// The time to scatter the same few MiB from pinned memory, in pieces of one size.
struct EngineTimes {
  Bytes piece;
  Duration dma;
  Duration kernel;
};

// By ascending piece size. Takes well under a second.
absl::StatusOr<std::vector<EngineTimes>> TimeEngines(const Device& device, CopyKernel& kernel);

// The largest piece size up to which the kernel is clearly faster; zero if it never is. It must win
// by a margin, since it alone slows the GPU's other processes.
Bytes LargestPieceForKernel(const std::vector<EngineTimes>& times);

}  // namespace kvtier::gpu
