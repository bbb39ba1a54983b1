#pragma once

#include <string_view>
#include <vector>

#include "gpu/handles.h"
#include "kvtier/client.h"

namespace kvtier::bench {

// How an engine got its device memory, which decides how it can be shared.
enum class Allocation {
  kClassic,    // cudaMalloc: by an IPC handle.
  kShareable,  // cuMemCreate: by file descriptors.
  kPrivate     // cuMemCreate without a handle type, as in vLLM's sleep mode: not at all.
};

inline constexpr Bytes kCacheSizeUnit = MiB(8);

// An engine's paged KV cache on a GPU, with a stream of its own. It holds one prefix in blocks in
// random order, and spare blocks that no transfer may touch. Where the sizes allow, it has the
// shape of Llama-3.1-8B's: a K and a V plane for each of 32 layers, and 16 blocks to a segment.
class PagedCache {
 public:
  // `size` is the prefix's, a multiple of kCacheSizeUnit. `piece` is one block of one plane, a
  // power of two up to 2 MiB. The cache is registered with `client`, which must outlive it.
  static absl::StatusOr<std::unique_ptr<PagedCache>> Create(Client& client,
                                                            const gpu::Device& device,
                                                            Allocation allocation, Bytes size,
                                                            Bytes piece);
  ~PagedCache();

  // Moves the prefix to other blocks, and queues the writing of the payloads of `content` to them.
  absl::Status Fill(std::string_view content);
  // Fails unless the first `length` segments hold `content` and the spare blocks are unchanged.
  absl::Status Check(std::string_view content, size_t length);
  // The same in steps: each layer is checked as the stream sees it when it gets there.
  absl::Status QueueReadOfLayer(uint32_t layer);
  absl::Status CheckWhatWasRead(std::string_view content, size_t length);

  absl::Status Drain() const;
  // As many bytes as the prefix has, in one piece between pinned memory and the cache.
  absl::Status OneLargeCopy(bool to_device) const;

  // For a transfer that comes after the work on the cache's stream.
  TransferOptions Options(Duration timeout, bool by_layer = false) const {
    return {.timeout = timeout, .stream = stream(), .layers = by_layer ? layers() : 0};
  }

  const gpu::Device& device() const { return device_; }
  gpu::cuda::Stream stream() const { return stream_.handle; }
  const std::vector<Placement>& placements() const { return placements_; }
  size_t length() const { return size_ / segment_; }
  Bytes segment() const { return segment_; }
  uint32_t layers() const { return std::max<uint32_t>(planes_ / 2, 1); }

 private:
  PagedCache(Client& client, const gpu::Device& device, Bytes size, Bytes piece);
  Bytes total() const { return size_ + segment_; }
  // Between a segment's bytes and its blocks in the image. The spare blocks are position length().
  void MoveSegment(size_t position, std::span<std::byte> bytes, bool to_image) const;
  absl::Status QueueCopy(Bytes offset, Bytes size, bool to_device) const;

  Client& client_;
  const gpu::Device& device_;
  const Bytes size_;
  const Bytes piece_;
  const Bytes segment_;
  const uint32_t planes_;
  std::vector<uint32_t> blocks_;
  std::vector<Placement> placements_;
  uint32_t fills_ = 0;
  gpu::Memory memory_;
  gpu::Memory image_;  // Pinned, and laid out as memory_ is.
  gpu::Stream stream_;
  Region region_;
};

}  // namespace kvtier::bench
