// A worker's side of sharing device memory and events.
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
  Bytes offset;
  Bytes size;
  std::string ipc_handle;     // For memory from cudaMalloc,
  std::vector<Chunk> chunks;  // or else for memory from cuMemCreate.
  uint64_t first_block = 0;   // Identifies the first chunk's physical memory.
};

absl::StatusOr<Export> Describe(const void* address, Bytes size);

// False if the start of a VMM range has since been unmapped or mapped anew, as by an engine's
// sleep.
bool IsStillMapped(const Export& memory);

// The descriptor keeps the memory allocated, so close it soon.
absl::StatusOr<UniqueFd> ExportChunk(const Device& device, const Chunk& chunk);

// An interprocess event, which returns to a pool when the last copy goes. The events are never
// destroyed, because using an imported event after its original is gone is undefined.
absl::StatusOr<std::shared_ptr<const Event>> BorrowEvent(const Device& device);

// Keeps the event out of the pool, for when a record of it may never complete.
void RetireEvent(std::shared_ptr<const Event> event);

}  // namespace kvtier::gpu
