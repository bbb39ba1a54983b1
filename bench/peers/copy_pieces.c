// The copy that stands in for a GPU's, for the peers that have none for host memory. tools/peers
// compiles it for the machine at hand. It streams its stores as kvtier does, because memcpy is
// slower, and kvtier's lead would then measure this file instead of the peer.
#include <stdint.h>
#include <string.h>

#if defined(__AVX512F__)
#include <immintrin.h>
typedef __m512i Vector;
#define STREAM(to, from) _mm512_stream_si512(to, _mm512_loadu_si512(from))
#elif defined(__AVX2__)
#include <immintrin.h>
typedef __m256i Vector;
#define STREAM(to, from) _mm256_stream_si256(to, _mm256_loadu_si256(from))
#endif

static void Copy(void* to, const void* from, size_t size) {
#ifdef STREAM
  if (((uintptr_t)to | size) % sizeof(Vector) == 0) {
    for (size_t i = 0; i < size / sizeof(Vector); ++i)
      STREAM((Vector*)to + i, (const Vector*)from + i);
    return;
  }
#endif
  memcpy(to, from, size);
}

void copy_pieces(void* const* to, const void* const* from, size_t count, size_t size) {
  for (size_t i = 0; i < count; ++i) Copy(to[i], from[i], size);
#ifdef STREAM
  _mm_sfence();
#endif
}
