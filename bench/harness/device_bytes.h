// Blocking copies between this process's own host and device memory.
#pragma once

#include "gpu/handles.h"

namespace kvtier::bench {

// Comes after the work on `stream`.
absl::Status CopyAndWait(const gpu::Device& device, gpu::Address to, gpu::Address from, Bytes size,
                         gpu::cuda::Stream stream = nullptr);

absl::StatusOr<Bytes> FreeDeviceMemory(const gpu::Device& device);

}  // namespace kvtier::bench
