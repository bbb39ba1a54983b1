#include "gpu/calibration.h"

#include <algorithm>

#include "absl/functional/function_ref.h"
#include "base/errors.h"

namespace kvtier::gpu {
namespace {

constexpr Bytes kSampleSize = MiB(8);
constexpr std::array kPieceSizes = {KiB(1), KiB(4), KiB(16), KiB(64), KiB(256)};
constexpr int kRuns = 3;
constexpr double kMargin = 1.25;

absl::StatusOr<Duration> BestTime(const Stream& stream,
                                  absl::FunctionRef<absl::Status(std::vector<Owner>&)> copy) {
  Duration best = Duration::max();
  for (int run = 0; run < kRuns; ++run) {
    std::vector<Owner> in_use;
    const Time start = Clock::now();
    absl::Status status = copy(in_use);
    status.Update(KVTIER_CUDA(StreamSynchronize, stream.handle));
    KVTIER_RETURN_IF_ERROR(status);
    best = std::min(best, Clock::now() - start);
  }
  return best;
}

}  // namespace

absl::StatusOr<std::vector<EngineTimes>> TimeEngines(const Device& device, CopyKernel& kernel) {
  KVTIER_USE_DEVICE(device);
  KVTIER_ASSIGN_OR_RETURN(const Memory host, Memory::AllocatePinned(device, kSampleSize));
  KVTIER_ASSIGN_OR_RETURN(const Memory target, Memory::Allocate(device, kSampleSize));
  KVTIER_ASSIGN_OR_RETURN(const Stream stream, Stream::Create(device));
  std::vector<EngineTimes> times;
  for (const Bytes size : kPieceSizes) {
    std::vector<Piece> pieces;
    // In reverse order on the device, so that the driver cannot join them.
    for (Bytes at; at < kSampleSize; at += size)
      pieces.push_back({target.address + (kSampleSize - size - at).count(),
                        host.address + at.count(), size.count()});
    KVTIER_ASSIGN_OR_RETURN(const Duration by_dma, BestTime(stream, [&](std::vector<Owner>&) {
                              return CopyByDma(pieces, stream.handle);
                            }));
    KVTIER_ASSIGN_OR_RETURN(const Duration by_kernel,
                            BestTime(stream, [&](std::vector<Owner>& in_use) {
                              return kernel.Launch(pieces, stream.handle, in_use);
                            }));
    times.push_back({size, by_dma, by_kernel});
  }
  return times;
}

Bytes LargestPieceForKernel(const std::vector<EngineTimes>& times) {
  Bytes largest;
  for (const EngineTimes& sample : times) {
    if (Seconds(sample.dma) < kMargin * Seconds(sample.kernel)) break;
    largest = sample.piece;
  }
  return largest;
}

}  // namespace kvtier::gpu
