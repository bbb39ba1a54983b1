#pragma once

#include <atomic>
#include <deque>
#include <functional>
#include <span>
#include <thread>

#include "base/mutex.h"
#include "gpu/handles.h"

namespace kvtier::gpu {

// Page-locks ("pins") the RAM tier's memory for every GPU. Pinning a large arena takes seconds, so
// a background thread pins it chunk by chunk, and a copy pins any chunk that it needs sooner. The
// thread retries a chunk that could not be pinned, at growing intervals.
//
// Thread-safe. No copy may be running when this object is destroyed.
class PinnedArena {
 public:
  // CUDA refuses a copy that spans two registrations, so copies are cut at multiples of this.
  static constexpr Bytes kChunkSize = MiB(64);

  // Called after each pass over the arena that leaves some of it unpinned, with the first error,
  // and with OK once a later pass has pinned the rest.
  using Observer = std::function<void(const absl::Status&)>;

  PinnedArena(const Device& device, std::span<std::byte> arena, Observer observer);

  struct Place {
    Address address;
    bool is_pinned;  // If false, use the address only with cuMemcpyAsync: no batch, no kernel.
  };
  Place At(Bytes offset);

  Bytes pinned() const { return Bytes(pinned_.load()); }

 private:
  struct Chunk {
    std::atomic<Address> on_device = 0;
    std::atomic<bool> refused = false;
    Mutex mutex;
    Owner registration ABSL_GUARDED_BY(mutex);
  };

  absl::Status Pin(size_t index);
  void PinAll(const std::stop_token& stop, const Observer& observer);

  const Device& device_;
  const std::span<std::byte> arena_;
  std::deque<Chunk> chunks_;
  std::atomic<uint64_t> pinned_ = 0;
  std::jthread pinner_;
};

}  // namespace kvtier::gpu
