#pragma once

#include <atomic>
#include <deque>
#include <mutex>
#include <span>
#include <thread>

#include "gpu/handles.h"

namespace kvtier::gpu {

// Page-locks the arena for every GPU. That takes seconds for a large one, so it goes chunk by chunk
// in the background, and a copy that gets ahead of it pins the chunk that it needs.
//
// Thread-safe. No copy may be running when it is destroyed.
class PinnedArena {
 public:
  // CUDA refuses a copy that spans two registrations, so copies are cut at multiples of this.
  static constexpr Bytes kChunkSize = MiB(64);

  PinnedArena(const Device& device, std::span<std::byte> arena);

  struct Place {
    Address host;
    // The same byte for a kernel; zero if its chunk could not be pinned, and so copies slowly.
    Address mapped;
  };
  Place At(Bytes offset);

  Bytes pinned() const { return Bytes(pinned_.load()); }

 private:
  struct Chunk {
    std::once_flag tried;
    Address mapped = 0;
    Owner registration;
  };

  void Pin(Chunk& chunk, std::span<std::byte> bytes);

  const Device& device_;
  const std::span<std::byte> arena_;
  std::deque<Chunk> chunks_;
  std::atomic<uint64_t> pinned_ = 0;
  std::jthread pinner_;
};

}  // namespace kvtier::gpu
