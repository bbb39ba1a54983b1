#include "gpu/copy_kernel.h"

extern "C" __global__ void __launch_bounds__(kvtier::gpu::kThreadsPerBlock)
    kvtier_copy_pieces(const kvtier::gpu::Piece* pieces, unsigned count) {
  kvtier::gpu::CopyPieces(pieces, count, blockIdx.x * blockDim.x + threadIdx.x,
                          gridDim.x * blockDim.x);
}
