#include "gpu/pinned_arena.h"

#include <algorithm>

#include "base/thread_pool.h"

namespace kvtier::gpu {

PinnedArena::PinnedArena(const Device& device, std::span<std::byte> arena)
    : device_(device),
      arena_(arena),
      chunks_(RoundUp(Bytes(arena.size()), kChunkSize) / kChunkSize),
      pinner_([this](const std::stop_token& stop) {
        NameThisThread("kvtier-pin");
        for (size_t index = 0; index < chunks_.size() && !stop.stop_requested(); ++index)
          At(kChunkSize * index);
      }) {}

PinnedArena::Place PinnedArena::At(Bytes offset) {
  Chunk& chunk = chunks_[offset / kChunkSize];
  std::call_once(chunk.tried, [&] {
    const std::span<std::byte> rest = arena_.subspan(RoundDown(offset, kChunkSize).count());
    Pin(chunk, rest.first(std::min(rest.size(), kChunkSize.count())));
  });
  return {AddressOf(arena_.data()) + offset.count(),
          chunk.mapped == 0 ? 0 : chunk.mapped + (offset % kChunkSize).count()};
}

void PinnedArena::Pin(Chunk& chunk, std::span<std::byte> bytes) {
  const Device::Scope scope(device_);
  if (!KVTIER_CUDA(MemHostRegister, bytes.data(), bytes.size(),
                   cuda::kHostPortable | cuda::kHostDeviceMap)
           .ok())
    return;
  chunk.registration = FreedBy(device_, [bytes] { cuda::api().MemHostUnregister(bytes.data()); });
  Address mapped = 0;
  if (!KVTIER_CUDA(MemHostGetDevicePointer, &mapped, bytes.data(), 0).ok()) return;
  chunk.mapped = mapped;
  pinned_ += bytes.size();
}

}  // namespace kvtier::gpu
