#include "bench/gpu/decoder.h"

#include <algorithm>

#include "base/errors.h"
#include "bench/harness/device_bytes.h"
#include "bench/harness/statistics.h"
#include "gpu/copy_kernel.h"

namespace kvtier::bench {
namespace {

constexpr uint32_t kLayers = 32;
constexpr Bytes kPiece = KiB(16);
constexpr std::chrono::milliseconds kLongestStep{5};

// gpu::CopyKernel would read its list of pieces across the bus, and so wait behind the restores.
constexpr const char* kKernelText =
#include "gpu/copy_kernel.ptx.inc"
    ;

}  // namespace

absl::StatusOr<Decoder> Decoder::Create(const gpu::Device& device, Bytes weights) {
  KVTIER_USE_DEVICE(device);
  Decoder decoder(device);
  gpu::cuda::Module loaded = nullptr;
  KVTIER_RETURN_IF_ERROR(KVTIER_CUDA(ModuleLoadData, &loaded, kKernelText));
  decoder.module_ = gpu::FreedBy(device, [loaded] { gpu::cuda::api().ModuleUnload(loaded); });
  KVTIER_RETURN_IF_ERROR(
      KVTIER_CUDA(ModuleGetFunction, &decoder.function_, loaded, gpu::kCopyKernelName));
  KVTIER_ASSIGN_OR_RETURN(decoder.stream_, gpu::Stream::Create(device));

  const Bytes share = RoundUp(weights / kLayers, kPiece);
  KVTIER_ASSIGN_OR_RETURN(decoder.memory_, gpu::Memory::Allocate(device, share * 2));
  std::vector<gpu::Piece> pieces;
  for (Bytes at; at < share; at += kPiece) {
    const gpu::Address from = decoder.memory_.address + at.count();
    pieces.push_back({from + share.count(), from, kPiece.count()});
  }
  const Bytes list_size(pieces.size() * sizeof(gpu::Piece));
  KVTIER_ASSIGN_OR_RETURN(decoder.pieces_, gpu::Memory::Allocate(device, list_size));
  KVTIER_RETURN_IF_ERROR(CopyAndWait(device, decoder.pieces_.address, gpu::AddressOf(pieces.data()),
                                     list_size, decoder.stream_.handle));
  decoder.piece_count_ = pieces.size();

  KVTIER_RETURN_IF_ERROR(decoder.Step().status());  // Warms up.
  KVTIER_ASSIGN_OR_RETURN(const Duration whole, decoder.Step());
  decoder.piece_count_ =
      std::clamp<double>(pieces.size() * Seconds(kLongestStep) / Seconds(whole), 1, pieces.size());
  return decoder;
}

absl::StatusOr<Duration> Decoder::Step() const {
  KVTIER_USE_DEVICE(device_);
  constexpr unsigned kPiecesPerBlock = gpu::kThreadsPerBlock / gpu::kWarpSize;
  gpu::Address list = pieces_.address;
  unsigned count = piece_count_;
  std::array<void*, 2> arguments = {&list, &count};
  const Time start = Clock::now();
  for (uint32_t layer = 0; layer < kLayers; ++layer) {
    KVTIER_RETURN_IF_ERROR(KVTIER_CUDA(LaunchKernel, function_, (count - 1) / kPiecesPerBlock + 1,
                                       1, 1, gpu::kThreadsPerBlock, 1, 1, 0, stream_.handle,
                                       arguments.data(), nullptr));
  }
  KVTIER_RETURN_IF_ERROR(KVTIER_CUDA(StreamSynchronize, stream_.handle));
  return Clock::now() - start;
}

absl::StatusOr<Sample> Decoder::P99OfSteps(size_t steps) const {
  std::vector<double> seconds;
  while (seconds.size() < steps) {
    KVTIER_ASSIGN_OR_RETURN(const Duration step, Step());
    seconds.push_back(Seconds(step));
  }
  return Sample{Quantile(std::move(seconds), 0.99)};
}

}  // namespace kvtier::bench
