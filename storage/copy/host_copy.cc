#include "storage/copy/host_copy.h"

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <utility>

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace kvtier {
namespace {

// A smaller transfer fits in the cache, where its reader will want it.
constexpr Bytes kStreamingThreshold = KiB(256);

void PlainCopy(std::byte* to, const std::byte* from, size_t size) { std::memcpy(to, from, size); }

#ifdef __x86_64__
constexpr size_t kLine = 64;

__attribute__((target("avx2"))) void StreamLinesAvx2(std::byte* to, const std::byte* from,
                                                     size_t lines) {
  auto* out = reinterpret_cast<__m256i*>(to);
  const auto* in = reinterpret_cast<const __m256i*>(from);
  for (; lines > 0; --lines, out += 2, in += 2) {
    const __m256i low = _mm256_loadu_si256(in);
    const __m256i high = _mm256_loadu_si256(in + 1);
    _mm256_stream_si256(out, low);
    _mm256_stream_si256(out + 1, high);
  }
}

// Intel's prefetchers follow each 4 KiB page by itself, so one core keeps more reads in flight when
// it takes turns among several pages.
__attribute__((target("avx2"))) void StreamPagesAvx2(std::byte* to, const std::byte* from,
                                                     size_t lines) {
  constexpr size_t kPage = 4096;
  constexpr size_t kGroup = 4 * kPage;
  constexpr size_t kTurn = 4 * kLine;
  for (; lines >= kGroup / kLine; lines -= kGroup / kLine, to += kGroup, from += kGroup) {
    for (size_t turn = 0; turn < kPage; turn += kTurn) {
      for (size_t at = turn; at < kGroup; at += kPage)
        StreamLinesAvx2(to + at, from + at, kTurn / kLine);
    }
  }
  StreamLinesAvx2(to, from, lines);
}

void StreamLinesSse2(std::byte* to, const std::byte* from, size_t lines) {
  auto* out = reinterpret_cast<__m128i*>(to);
  const auto* in = reinterpret_cast<const __m128i*>(from);
  for (size_t i = 0; i < lines * 4; ++i) _mm_stream_si128(out + i, _mm_loadu_si128(in + i));
}

// Streams whole cache lines only: a partly written line is slower than a plain store.
template <auto StreamLines>
void StreamingCopy(std::byte* to, const std::byte* from, size_t size) {
  const size_t head = -reinterpret_cast<uintptr_t>(to) % kLine;
  if (size < head + kLine) return PlainCopy(to, from, size);
  const size_t lines = (size - head) / kLine;
  const size_t tail_at = head + lines * kLine;
  if (head > 0) PlainCopy(to, from, head);
  StreamLines(to + head, from + head, lines);
  if (tail_at < size) PlainCopy(to + tail_at, from + tail_at, size - tail_at);
}
#endif

std::vector<CopyRoutine> DetectRoutines() {
  std::vector<CopyRoutine> routines;
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2")) {
    routines = {{"avx2", StreamingCopy<StreamLinesAvx2>},
                {"avx2 across pages", StreamingCopy<StreamPagesAvx2>}};
    if (__builtin_cpu_is("intel")) std::swap(routines[0], routines[1]);
  }
  routines.push_back({"sse2", StreamingCopy<StreamLinesSse2>});
#endif
  routines.push_back({"memcpy", PlainCopy});
  return routines;
}

}  // namespace

const std::vector<CopyRoutine>& CopyRoutines() {
  static const std::vector<CopyRoutine> routines = DetectRoutines();
  return routines;
}

HostCopier::HostCopier(Bytes transfer_size)
    : routine_(transfer_size >= kStreamingThreshold ? CopyRoutines().front()
                                                    : CopyRoutines().back()) {}

HostCopier::~HostCopier() {
#ifdef __x86_64__
  _mm_sfence();
#endif
}

}  // namespace kvtier
