#include "gpu/pinned_arena.h"

#include <algorithm>
#include <condition_variable>

#include "base/thread_pool.h"

namespace kvtier::gpu {
namespace {

constexpr std::chrono::milliseconds kFirstPause{500};
constexpr std::chrono::minutes kLongestPause{5};

}  // namespace

PinnedArena::PinnedArena(const Device& device, std::span<std::byte> arena, Observer observer)
    : device_(device),
      arena_(arena),
      chunks_(RoundUp(Bytes(arena.size()), kChunkSize) / kChunkSize),
      pinner_([this, observer = std::move(observer)](const std::stop_token& stop) {
        PinAll(stop, observer);
      }) {}

void PinnedArena::PinAll(const std::stop_token& stop, const Observer& observer) {
  NameThisThread("kvtier-pin");
  for (Duration pause = kFirstPause;; pause = std::min<Duration>(pause * 2, kLongestPause)) {
    absl::Status status;
    for (size_t index = 0; index < chunks_.size(); ++index) {
      if (stop.stop_requested()) return;
      status.Update(Pin(index));
    }
    if (!status.ok() || pause > kFirstPause) observer(status);
    if (status.ok()) return;
    std::mutex unshared;
    std::unique_lock lock(unshared);
    std::condition_variable_any().wait_for(lock, stop, pause, [] { return false; });
  }
}

PinnedArena::Place PinnedArena::At(Bytes offset) {
  const Chunk& chunk = chunks_[offset / kChunkSize];
  if (chunk.on_device == 0 && !chunk.refused) Pin(offset / kChunkSize).IgnoreError();
  if (const Address start = chunk.on_device; start != 0)
    return {start + (offset % kChunkSize).count(), true};
  return {AddressOf(arena_.data()) + offset.count(), false};
}

absl::Status PinnedArena::Pin(size_t index) {
  Chunk& chunk = chunks_[index];
  const Lock lock(chunk.mutex);
  if (chunk.on_device != 0) return absl::OkStatus();
  const std::span<std::byte> rest = arena_.subspan(kChunkSize.count() * index);
  const absl::StatusOr<Memory> pinned =
      Memory::Pin(device_, rest.first(std::min(rest.size(), kChunkSize.count())));
  chunk.refused = !pinned.ok();
  if (!pinned.ok()) return pinned.status();
  chunk.registration = pinned->owner;
  chunk.on_device = pinned->address;
  pinned_ += pinned->size.count();
  return absl::OkStatus();
}

}  // namespace kvtier::gpu
