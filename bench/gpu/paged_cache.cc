#include "bench/gpu/paged_cache.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <random>

#include "base/errors.h"
#include "bench/harness/payload.h"
#include "gpu/vmm.h"

namespace kvtier::bench {
namespace {

constexpr uint64_t kPlanes = 64;
constexpr uint64_t kBlocksPerSegment = 16;
constexpr Bytes kLargestSegment = MiB(32);
constexpr Bytes kChunk = MiB(2);
constexpr std::string_view kSpare = "spare";

// A prefix has at least four.
Bytes SegmentFor(Bytes size, Bytes piece) {
  return std::min(piece * kPlanes * kBlocksPerSegment,
                  Bytes(std::gcd(size.count() / 4, kLargestSegment.count())));
}

}  // namespace

PagedCache::PagedCache(Client& client, const gpu::Device& device, Bytes size, Bytes piece)
    : client_(client),
      device_(device),
      size_(size),
      piece_(piece),
      segment_(SegmentFor(size, piece)),
      planes_(std::min<uint64_t>(kPlanes, segment_ / piece)),
      blocks_(total() / (piece * planes_)) {
  std::iota(blocks_.begin(), blocks_.end(), 0);
}

absl::StatusOr<std::unique_ptr<PagedCache>> PagedCache::Create(Client& client,
                                                               const gpu::Device& device,
                                                               Allocation allocation, Bytes size,
                                                               Bytes piece) {
  std::unique_ptr<PagedCache> cache(new PagedCache(client, device, size, piece));
  const Bytes total = cache->total();
  KVTIER_ASSIGN_OR_RETURN(cache->memory_,
                          allocation == Allocation::kClassic
                              ? gpu::Memory::Allocate(device, total)
                              : gpu::AllocateChunks(device, RoundUp(total, kChunk) / kChunk,
                                                    allocation == Allocation::kShareable));
  KVTIER_ASSIGN_OR_RETURN(cache->image_, gpu::Memory::AllocatePinned(device, total));
  KVTIER_ASSIGN_OR_RETURN(cache->stream_, gpu::Stream::Create(device));
  Layout layout{static_cast<uint32_t>(cache->blocks_.size())};
  for (uint32_t plane = 0; plane < cache->planes_; ++plane)
    layout.planes.push_back({0, total / cache->planes_ * plane, piece, piece});
  KVTIER_ASSIGN_OR_RETURN(
      cache->region_,
      client.Register({Buffer::Device(gpu::PointerTo(cache->memory_.address), total)}, layout));
  return cache;
}

PagedCache::~PagedCache() {
  if (region_) client_.Unregister(region_, std::chrono::seconds(5)).IgnoreError();
  if (stream_.owner) Drain().IgnoreError();
}

void PagedCache::MoveSegment(size_t position, std::span<std::byte> bytes, bool to_image) const {
  const size_t count = segment_ / (piece_ * planes_);
  std::byte* in_segment = bytes.data();
  for (uint32_t plane = 0; plane < planes_; ++plane) {
    for (const uint32_t block : std::span(blocks_).subspan(position * count, count)) {
      std::byte* in_image =
          gpu::PointerTo(image_.address) + (plane * blocks_.size() + block) * piece_.count();
      std::memcpy(to_image ? in_image : in_segment, to_image ? in_segment : in_image,
                  piece_.count());
      in_segment += piece_.count();
    }
  }
}

absl::Status PagedCache::QueueCopy(Bytes offset, Bytes size, bool to_device) const {
  KVTIER_USE_DEVICE(device_);
  const gpu::Address on_device = memory_.address + offset.count();
  const gpu::Address on_host = image_.address + offset.count();
  return KVTIER_CUDA(MemcpyAsync, to_device ? on_device : on_host, to_device ? on_host : on_device,
                     size.count(), stream());
}

absl::Status PagedCache::Drain() const {
  KVTIER_USE_DEVICE(device_);
  return KVTIER_CUDA(StreamSynchronize, stream());
}

absl::Status PagedCache::Fill(std::string_view content) {
  KVTIER_RETURN_IF_ERROR(Drain());
  std::shuffle(blocks_.begin(), blocks_.end(), std::minstd_rand(++fills_));
  const size_t count = segment_ / (piece_ * planes_);
  std::vector<std::byte> bytes(segment_.count());
  placements_.clear();
  for (uint32_t position = 0; position <= length(); ++position) {
    FillPayload(position < length() ? content : kSpare, position, bytes);
    MoveSegment(position, bytes, /*to_image=*/true);
    const uint32_t* first = &blocks_[position * count];
    if (position < length())
      placements_.push_back({position, 0, region_, {.blocks = {first, first + count}}});
  }
  return QueueCopy({}, total(), /*to_device=*/true);
}

absl::Status PagedCache::Check(std::string_view content, size_t length) {
  KVTIER_RETURN_IF_ERROR(QueueCopy({}, total(), /*to_device=*/false));
  return CheckWhatWasRead(content, length);
}

absl::Status PagedCache::QueueReadOfLayer(uint32_t layer) {
  return QueueCopy(total() / layers() * layer, total() / layers(), /*to_device=*/false);
}

absl::Status PagedCache::CheckWhatWasRead(std::string_view content, size_t length) {
  KVTIER_RETURN_IF_ERROR(Drain());
  std::vector<std::byte> bytes(segment_.count());
  for (size_t position = 0; position < length; ++position) {
    MoveSegment(position, bytes, /*to_image=*/false);
    if (!IsPayload(content, position, bytes))
      return Error(Code::kDataLoss, "segment {} has wrong bytes on the GPU", position);
  }
  MoveSegment(this->length(), bytes, /*to_image=*/false);
  return IsPayload(kSpare, this->length(), bytes)
             ? absl::OkStatus()
             : absl::DataLossError("blocks outside the transfer have wrong bytes");
}

absl::Status PagedCache::OneLargeCopy(bool to_device) const {
  KVTIER_RETURN_IF_ERROR(QueueCopy({}, size_, to_device));
  return Drain();
}

}  // namespace kvtier::bench
