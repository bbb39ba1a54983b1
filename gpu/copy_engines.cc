#include "gpu/copy_engines.h"

#include <algorithm>

#include "base/errors.h"

namespace kvtier::gpu {
namespace {

constexpr unsigned kPiecesPerList = 16384;
// Enough threads to fill the bus, on a fraction of a large GPU.
constexpr unsigned kBlocksForBus = 32;
// One warp copies a piece alone, so larger ones are cut up to keep all warps busy.
constexpr uint64_t kLargestPiece = KiB(16).count();

// PTX, which the driver compiles for whichever GPU it has.
constexpr const char* kKernelText =
#include "copy_kernel.ptx.inc"
    ;

}  // namespace

absl::Status CopyByDma(std::span<const Piece> pieces, cuda::Stream stream, bool batch) {
  const cuda::Api& api = cuda::api();
  if (!batch || pieces.size() < 2 ||
      (api.MemcpyBatchAsync_v2 == nullptr && api.MemcpyBatchAsync_v1 == nullptr)) {
    for (const Piece& piece : pieces)
      KVTIER_RETURN_IF_ERROR(KVTIER_CUDA(MemcpyAsync, piece.to, piece.from, piece.size, stream));
    return absl::OkStatus();
  }
  std::vector<Address> to;
  std::vector<Address> from;
  std::vector<size_t> sizes;
  for (const Piece& piece : pieces) {
    to.push_back(piece.to);
    from.push_back(piece.from);
    sizes.push_back(piece.size);
  }
  cuda::CopyAttributes attributes{.flags = cuda::kCopyPrefersOverlapWithCompute};
  size_t from_piece = 0;
  if (api.MemcpyBatchAsync_v2 != nullptr) {
    return KVTIER_CUDA(MemcpyBatchAsync_v2, to.data(), from.data(), sizes.data(), sizes.size(),
                       &attributes, &from_piece, 1, stream);
  }
  size_t failed_piece = 0;
  return KVTIER_CUDA(MemcpyBatchAsync_v1, to.data(), from.data(), sizes.data(), sizes.size(),
                     &attributes, &from_piece, 1, &failed_piece, stream);
}

absl::StatusOr<std::unique_ptr<CopyKernel>> CopyKernel::Load(const Device& device) {
  KVTIER_USE_DEVICE(device);
  std::unique_ptr<CopyKernel> kernel(new CopyKernel(device));
  cuda::Module loaded = nullptr;
  KVTIER_RETURN_IF_ERROR(KVTIER_CUDA(ModuleLoadData, &loaded, kKernelText));
  kernel->module_ = FreedBy(device, [loaded] { cuda::api().ModuleUnload(loaded); });
  KVTIER_RETURN_IF_ERROR(
      KVTIER_CUDA(ModuleGetFunction, &kernel->function_, loaded, kCopyKernelName));
  return kernel;
}

absl::StatusOr<Piece*> CopyKernel::BorrowList(std::vector<Owner>& in_use) {
  Memory list;
  {
    const Lock lock(mutex_);
    if (!idle_lists_.empty()) {
      list = std::move(idle_lists_.back());
      idle_lists_.pop_back();
    }
  }
  if (list.address == 0) {
    KVTIER_ASSIGN_OR_RETURN(list,
                            Memory::AllocatePinned(device_, Bytes(sizeof(Piece)) * kPiecesPerList));
  }
  in_use.emplace_back(nullptr, [this, list](void*) {
    const Lock lock(mutex_);
    idle_lists_.push_back(list);
  });
  return reinterpret_cast<Piece*>(PointerTo(list.address));
}

absl::Status CopyKernel::Launch(std::span<const Piece> pieces, cuda::Stream stream,
                                std::vector<Owner>& in_use) {
  for (uint64_t done = 0; !pieces.empty();) {
    KVTIER_ASSIGN_OR_RETURN(Piece * list, BorrowList(in_use));
    unsigned count = 0;
    while (count < kPiecesPerList && !pieces.empty()) {
      const Piece& piece = pieces.front();
      const uint64_t size = std::min(kLargestPiece, piece.size - done);
      list[count++] = {piece.to + done, piece.from + done, size};
      done += size;
      if (done < piece.size) continue;
      pieces = pieces.subspan(1);
      done = 0;
    }
    KVTIER_RETURN_IF_ERROR(LaunchList(AddressOf(list), count, kBlocksForBus, stream));
  }
  return absl::OkStatus();
}

absl::Status CopyKernel::LaunchList(Address list, unsigned count, unsigned blocks,
                                    cuda::Stream stream) const {
  std::array<void*, 2> arguments = {&list, &count};
  return KVTIER_CUDA(LaunchKernel, function_, blocks, 1, 1, kThreadsPerBlock, 1, 1, 0, stream,
                     arguments.data(), nullptr);
}

}  // namespace kvtier::gpu
