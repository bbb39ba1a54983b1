#include <algorithm>

#include "base/errors.h"
#include "bench/gpu/checks.h"
#include "bench/harness/device_bytes.h"
#include "gpu/copy_engines.h"

namespace kvtier::bench {

absl::StatusOr<std::function<absl::Status()>> MakeDecodeStep(const gpu::Device& device,
                                                             Bytes weights) {
  constexpr uint32_t kLayers = 32;
  constexpr Bytes kPiece = KiB(16);
  constexpr std::chrono::milliseconds kLongestStep{5};
  KVTIER_ASSIGN_OR_RETURN(const std::shared_ptr<gpu::CopyKernel> kernel,
                          gpu::CopyKernel::Load(device));
  KVTIER_ASSIGN_OR_RETURN(const gpu::Stream stream, gpu::Stream::Create(device));
  const Bytes share = RoundUp(weights / kLayers, kPiece);
  KVTIER_ASSIGN_OR_RETURN(const gpu::Memory memory, gpu::Memory::Allocate(device, share * 2));
  std::vector<gpu::Piece> pieces;
  for (gpu::Address from = memory.address; from < memory.address + share.count();
       from += kPiece.count())
    pieces.push_back({from + share.count(), from, kPiece.count()});
  // A list in host memory would be read across the bus, and so wait behind the restores.
  const Bytes list_size(pieces.size() * sizeof(gpu::Piece));
  KVTIER_ASSIGN_OR_RETURN(const gpu::Memory list, gpu::Memory::Allocate(device, list_size));
  KVTIER_RETURN_IF_ERROR(
      CopyAndWait(device, list.address, gpu::AddressOf(pieces.data()), list_size, stream.handle));

  const auto step = [&device, kernel, stream, list, owner = memory.owner](unsigned count) {
    KVTIER_USE_DEVICE(device);
    const unsigned blocks = (count - 1) / (gpu::kThreadsPerBlock / gpu::kWarpSize) + 1;
    for (uint32_t layer = 0; layer < kLayers; ++layer)
      KVTIER_RETURN_IF_ERROR(kernel->LaunchList(list.address, count, blocks, stream.handle));
    return KVTIER_CUDA(StreamSynchronize, stream.handle);
  };
  KVTIER_RETURN_IF_ERROR(step(pieces.size()));  // Warms up.
  KVTIER_ASSIGN_OR_RETURN(const Sample whole, TimeEach(1, 1, [&] { return step(pieces.size()); }));
  const unsigned count =
      std::clamp<double>(pieces.size() * Seconds(kLongestStep) / whole.seconds, 1, pieces.size());
  return [step, count] { return step(count); };
}

}  // namespace kvtier::bench
