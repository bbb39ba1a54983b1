// Two ways to put many copies ("pieces") on a CUDA stream: by DMA or by a kernel. The pieces of one
// call may be copied in any order. The device's context must be current.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "base/mutex.h"
#include "gpu/copy_kernel.h"
#include "gpu/handles.h"

namespace kvtier::gpu {

// DMA has a cost for each piece, which keeps smaller pieces than this from filling the bus. vLLM's
// own offloading found the same threshold, 28 KiB, on an H100.
inline constexpr Bytes kSmallestPieceForDma = KiB(32);

// Copies with the GPU's copy engines, which run beside other processes' kernels. Makes one batched
// call if the driver supports that and `batch` is set, and otherwise one call for each piece.
absl::Status CopyByDma(std::span<const Piece> pieces, cuda::Stream stream, bool batch = true);

// Copies any number of pieces with one launch. The kernel runs beside this process's other kernels,
// but takes time slices from every other process on the GPU. Host memory must be pinned.
//
// Thread-safe.
class CopyKernel {
 public:
  static absl::StatusOr<std::unique_ptr<CopyKernel>> Load(const Device& device);

  // The kernel reads the list of pieces from pinned buffers, whose owners are appended to `in_use`.
  // Keep the owners until the kernel has finished, and destroy them before this object.
  absl::Status Launch(std::span<const Piece> pieces, cuda::Stream stream,
                      std::vector<Owner>& in_use);
  // One launch, for a list of small pieces that the device can read at `list`.
  absl::Status LaunchList(Address list, unsigned count, unsigned blocks, cuda::Stream stream) const;

 private:
  explicit CopyKernel(const Device& device) : device_(device) {}
  absl::StatusOr<Piece*> BorrowList(std::vector<Owner>& in_use);

  const Device& device_;
  Owner module_;
  cuda::Function function_ = nullptr;
  Mutex mutex_;
  std::vector<Memory> idle_lists_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace kvtier::gpu
