// Memory that a worker shares with the daemon.
#pragma once

#include <cstddef>
#include <memory>
#include <span>

#include "absl/status/statusor.h"
#include "kvtier/units.h"

namespace kvtier {

// Names memory for Client::Register, which keeps its own duplicate of the descriptor.
class Buffer {
 public:
  // A whole memfd, sealed with F_SEAL_SHRINK.
  static Buffer Memfd(int fd) { return Buffer(fd); }

  int fd() const { return fd_; }

 private:
  explicit Buffer(int fd) : fd_(fd) {}

  int fd_;
};

// A sealed, zeroed and mapped memfd whose pages are already allocated. Copies share the memory.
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
