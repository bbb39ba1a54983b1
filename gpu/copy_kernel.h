// The gather and scatter kernel's arguments and body. It also compiles for the host, where the
// test device runs it.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define KVTIER_ON_DEVICE __device__
#else
#define KVTIER_ON_DEVICE
#endif

namespace kvtier::gpu {

// One contiguous copy.
struct Piece {
  uint64_t to;
  uint64_t from;
  uint64_t size;
};

inline constexpr const char* kCopyKernelName = "kvtier_copy_pieces";
inline constexpr unsigned kWarpSize = 32;
inline constexpr unsigned kThreadsPerBlock = 256;

struct alignas(16) Vector {
  uint64_t low;
  uint64_t high;
};

// One thread's share. A warp takes a piece at a time, and its threads take neighbouring 16-byte
// vectors. Bytes outside whole vectors, and pieces whose two ends align differently, go singly.
// NOLINTBEGIN(performance-no-int-to-ptr)
KVTIER_ON_DEVICE inline void CopyPieces(const Piece* pieces, unsigned count, unsigned thread,
                                        unsigned threads) {
  const unsigned lane = thread % kWarpSize;
  for (unsigned index = thread / kWarpSize; index < count; index += threads / kWarpSize) {
    const Piece piece = pieces[index];
    uint64_t head =
        (piece.to - piece.from) % sizeof(Vector) == 0 ? -piece.to % sizeof(Vector) : piece.size;
    if (head > piece.size) head = piece.size;
    const uint64_t vectors = (piece.size - head) / sizeof(Vector);

    auto* __restrict__ out = reinterpret_cast<Vector*>(piece.to + head);
    const auto* __restrict__ in = reinterpret_cast<const Vector*>(piece.from + head);
#ifdef __CUDACC__
#pragma unroll 4
#endif
    for (uint64_t i = lane; i < vectors; i += kWarpSize) out[i] = in[i];

    for (uint64_t i = lane; i < piece.size - vectors * sizeof(Vector); i += kWarpSize) {
      const uint64_t at = i < head ? i : i + vectors * sizeof(Vector);
      reinterpret_cast<char*>(piece.to)[at] = reinterpret_cast<const char*>(piece.from)[at];
    }
  }
}
// NOLINTEND(performance-no-int-to-ptr)

}  // namespace kvtier::gpu
