// Memory that a worker shares with the daemon.
#pragma once

#include <cstddef>
#include <memory>
#include <span>

#include "absl/status/statusor.h"
#include "kvtier/units.h"

namespace kvtier {

// Names memory for Client::Register.
struct Buffer {
  // A whole memfd, sealed with F_SEAL_SHRINK. Register keeps its own duplicate of the descriptor.
  static Buffer Memfd(int fd) { return {.fd = fd}; }
  // Any part of an allocation from cudaMalloc, or of a range mapped from cuMemCreate allocations.
  // Free it only after Client::Unregister.
  static Buffer Device(const void* address, Bytes size) {
    return {.address = address, .size = size};
  }

  int fd = -1;
  const void* address = nullptr;
  Bytes size;
};

// Host memory that Client::Register accepts: a memfd that is sealed, zeroed and mapped, and whose
// pages are already allocated. Copies of this object share the memory.
class SharedMemory {
 public:
  static absl::StatusOr<SharedMemory> Create(Bytes size);

  std::span<std::byte> bytes() const;
  Buffer buffer() const;

 private:
  struct State;
  std::shared_ptr<const State> state_;
};

}  // namespace kvtier
