// A worker's side of sharing device memory.
#pragma once

#include <string>
#include <vector>

#include "base/posix.h"
#include "gpu/handles.h"

namespace kvtier::gpu {

// One physical allocation of a range made with CUDA's virtual memory management; see vmm.h.
struct Chunk {
  Address address = 0;
  Bytes size;
};

// Describes some device memory so that another process can map it. Frameworks carve tensors out of
// larger allocations, so the memory starts `offset` bytes into what gets mapped.
struct Export {
  const Device* device = nullptr;
  Address address = 0;
  Bytes size;
  absl::Status obstacle;  // OK, or the reason why no other process can map the memory.
  Bytes offset;
  std::string ipc_handle;     // Set for memory from cudaMalloc.
  std::vector<Chunk> chunks;  // Set for memory from cuMemCreate.
  uint64_t first_block = 0;   // Identifies the first chunk's physical memory.
};

// Fails only if the bytes are not all device memory of this process.
absl::StatusOr<Export> Describe(const void* address, Bytes size);

// False if the first chunk was unmapped or remapped since Describe, as by an engine's sleep mode.
bool IsStillMapped(const Export& memory);

// The descriptor keeps the memory allocated, so close it soon.
absl::StatusOr<UniqueFd> ExportChunk(const Device& device, const Chunk& chunk);

}  // namespace kvtier::gpu
