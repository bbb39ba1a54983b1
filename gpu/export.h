// A worker's side of sharing device memory.
#pragma once

#include <string>
#include <vector>

#include "base/posix.h"
#include "gpu/handles.h"

namespace kvtier::gpu {

// One physical allocation of a VMM range.
struct Chunk {
  Address address = 0;
  Bytes size;
};

// How another process can map some device memory. Frameworks sub-allocate, so the memory starts
// `offset` bytes into what gets mapped.
struct Export {
  const Device* device = nullptr;
  Address address = 0;
  Bytes size;
  absl::Status obstacle;  // Why no other process can map it, if none can.
  Bytes offset;
  std::string ipc_handle;     // For memory from cudaMalloc,
  std::vector<Chunk> chunks;  // or else for memory from cuMemCreate.
  uint64_t first_block = 0;   // Identifies the first chunk's physical memory.
};

// Fails only if the bytes are not all device memory of this process.
absl::StatusOr<Export> Describe(const void* address, Bytes size);

// False if the start of a VMM range has since been unmapped or mapped anew, as by an engine's
// sleep.
bool IsStillMapped(const Export& memory);

// The descriptor keeps the memory allocated, so close it soon.
absl::StatusOr<UniqueFd> ExportChunk(const Device& device, const Chunk& chunk);

}  // namespace kvtier::gpu
