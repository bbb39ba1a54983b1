#include "storage/ssd/codec.h"

#include <sys/mman.h>
#include <zstd.h>

#include <cstring>
#include <span>
#include <vector>

namespace kvtier {
namespace {

constexpr Bytes kChunk = KiB(256);
constexpr size_t kPlanes = 2;
// A loop of a fixed length is one that the compiler vectorises.
constexpr size_t kPairsAtOnce = 64;

// The stored size of each plane, in order. A plane of its full size is not compressed.
using PlaneSizes = std::vector<uint32_t>;

// What one thread needs for one chunk. Nothing in it outlasts the chunk.
struct Workspace {
  Workspace() {
    // The gain is all in Huffman coding. A search for matches takes half of the time, and finds
    // mostly accidents that cost more than they save.
    ZSTD_CCtx_setParameter(compressor.get(), ZSTD_c_compressionLevel, 1);
    ZSTD_CCtx_setParameter(compressor.get(), ZSTD_c_minMatch, 7);
    ZSTD_CCtx_setParameter(compressor.get(), ZSTD_c_hashLog, 6);
  }

  std::unique_ptr<ZSTD_CCtx, size_t (*)(ZSTD_CCtx*)> compressor{ZSTD_createCCtx(), ZSTD_freeCCtx};
  std::unique_ptr<ZSTD_DCtx, size_t (*)(ZSTD_DCtx*)> decompressor{ZSTD_createDCtx(), ZSTD_freeDCtx};
  std::vector<std::byte> chunk = std::vector<std::byte>(kChunk.count());
  std::vector<std::byte> planes = std::vector<std::byte>(kChunk.count());
};

Workspace& ThisThreads() {
  thread_local Workspace workspace;
  return workspace;
}

void Split(const std::byte* __restrict pairs, size_t count, std::byte* __restrict low,
           std::byte* __restrict high) {
  for (size_t from = 0; from < count; from += kPairsAtOnce) {
    for (size_t i = 0; i < kPairsAtOnce; ++i) {
      low[from + i] = pairs[2 * (from + i)];
      high[from + i] = pairs[2 * (from + i) + 1];
    }
  }
}

void Join(const std::byte* __restrict low, const std::byte* __restrict high, size_t count,
          std::byte* __restrict pairs) {
  for (size_t from = 0; from < count; from += kPairsAtOnce) {
    for (size_t i = 0; i < kPairsAtOnce; ++i) {
      pairs[2 * (from + i)] = low[from + i];
      pairs[2 * (from + i) + 1] = high[from + i];
    }
  }
}

void Gather(const std::byte* base, ExtentCursor& from, Bytes size, void* to) {
  auto* next = static_cast<std::byte*>(to);
  from.Consume(size, [&](Extent piece) {
    next = std::copy_n(base + piece.offset.count(), piece.size.count(), next);
  });
}

void Scatter(const std::byte* from, Bytes size, std::byte* base, ExtentCursor& to) {
  to.Consume(size, [&](Extent piece) {
    std::memcpy(base + piece.offset.count(), from, piece.size.count());
    from += piece.size.count();
  });
}

size_t ChunksIn(Bytes total) { return RoundUp(total, kChunk) / kChunk; }

size_t PlaneSize(Bytes total, size_t chunk) {
  return std::min(kChunk, total - kChunk * chunk).count() / kPlanes;
}

// Mapped, so that it goes back to the system at once and stays out of core dumps.
std::shared_ptr<std::byte> MapPages(size_t size) {
  void* pages = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (pages == MAP_FAILED) return nullptr;
  madvise(pages, size, MADV_DONTDUMP);
  madvise(pages, size, MADV_HUGEPAGE);
  return {static_cast<std::byte*>(pages), [size](std::byte* start) { munmap(start, size); }};
}

absl::Status Damaged() { return absl::DataLossError("its encoding is damaged"); }

}  // namespace

// Works from the end, because the planes must end with the last page.
std::optional<EncodedSegment> Encode(const std::byte* base, const ExtentList& extents,
                                     absl::FunctionRef<void()> pause) {
  const Bytes total = TotalSize(extents);
  PlaneSizes sizes(kPlanes * ChunksIn(total));
  const size_t table = std::span(sizes).size_bytes();
  const size_t room = RoundDown(total - total / 16, kPageSize).count();
  const std::shared_ptr<std::byte> out = room == 0 ? nullptr : MapPages(room);
  if (!out) return std::nullopt;
  Workspace& work = ThisThreads();
  size_t start = room;
  for (size_t chunk = ChunksIn(total); chunk-- > 0; pause()) {
    const size_t plane_size = PlaneSize(total, chunk);
    ExtentCursor in(extents, kChunk * chunk);
    Gather(base, in, Bytes(kPlanes * plane_size), work.chunk.data());
    Split(work.chunk.data(), plane_size, work.planes.data(), work.planes.data() + plane_size);
    for (size_t plane = kPlanes; plane-- > 0;) {
      const std::byte* bytes = work.planes.data() + plane * plane_size;
      // An error is a huge number, so it leaves the plane as it is.
      const size_t size =
          std::min(plane_size, ZSTD_compress2(work.compressor.get(), work.chunk.data(),
                                              work.chunk.size(), bytes, plane_size));
      if (start < table + size) return std::nullopt;
      start -= size;
      std::memcpy(out.get() + start, size < plane_size ? work.chunk.data() : bytes, size);
      sizes[kPlanes * chunk + plane] = size;
    }
  }
  start = RoundDown(Bytes(start - table), kPageSize).count();
  std::memcpy(out.get() + start, sizes.data(), table);
  return EncodedSegment{{out, out.get() + start}, Bytes(room - start)};
}

// No plane is stored larger than it is, so the output never overtakes the input that is left.
absl::Status Decode(std::byte* base, const ExtentList& extents, Bytes stored,
                    absl::FunctionRef<void()> pause) {
  const Bytes total = TotalSize(extents);
  PlaneSizes sizes(kPlanes * ChunksIn(total));
  const Bytes table{std::span(sizes).size_bytes()};
  if (stored < table) return Damaged();
  ExtentCursor in(extents, total - stored);
  Gather(base, in, table, sizes.data());
  Bytes planes;
  for (size_t i = 0; i < sizes.size(); ++i) {
    if (sizes[i] > PlaneSize(total, i / kPlanes)) return Damaged();
    planes += Bytes(sizes[i]);
  }
  if (Padded(table + planes) != stored) return Damaged();

  Workspace& work = ThisThreads();
  in = ExtentCursor(extents, total - planes);
  ExtentCursor out(extents);
  for (size_t chunk = 0; chunk < ChunksIn(total); ++chunk, pause()) {
    const size_t plane_size = PlaneSize(total, chunk);
    for (size_t plane = 0; plane < kPlanes; ++plane) {
      const size_t size = sizes[kPlanes * chunk + plane];
      std::byte* bytes = work.planes.data() + plane * plane_size;
      Gather(base, in, Bytes(size), size < plane_size ? work.chunk.data() : bytes);
      if (size < plane_size && ZSTD_decompressDCtx(work.decompressor.get(), bytes, plane_size,
                                                   work.chunk.data(), size) != plane_size) {
        return Damaged();
      }
    }
    Join(work.planes.data(), work.planes.data() + plane_size, plane_size, work.chunk.data());
    Scatter(work.chunk.data(), Bytes(kPlanes * plane_size), base, out);
  }
  return absl::OkStatus();
}

}  // namespace kvtier
