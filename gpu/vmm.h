// CUDA's virtual memory management: physical allocations, mapped one after another.
#pragma once

#include <span>

#include "gpu/handles.h"

namespace kvtier::gpu {

struct SharedChunk {
  int fd = -1;
  Bytes size;
};

// Maps another process's allocations. The descriptors may be closed afterwards.
absl::StatusOr<Memory> MapChunks(const Device& device, std::span<const SharedChunk> chunks,
                                 int access = cuda::kAccessReadWrite);

// Makes one allocation of at least `size` that can be exported as a file descriptor. Unlike an IPC
// handle, a descriptor also works between processes of different users.
absl::StatusOr<Memory> AllocateShareable(const Device& device, Bytes size);

// Allocates `count` chunks of the smallest size, as engines do for sleep mode and expandable
// segments.
absl::StatusOr<Memory> AllocateChunks(const Device& device, size_t count, bool shareable = true);

}  // namespace kvtier::gpu
