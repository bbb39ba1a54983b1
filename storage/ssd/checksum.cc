#include "storage/ssd/checksum.h"

#define XXH_STATIC_LINKING_ONLY
#include <xxhash.h>
#ifdef __x86_64__
#include <xxh_x86dispatch.h>  // Replaces the XXH3 calls with ones that pick SIMD code at run time.
#endif

#include "base/binary.h"

namespace kvtier {

uint64_t SegmentChecksum(std::string_view store_id, const SegmentIdentity& identity,
                         const std::byte* base, const ExtentList& extents,
                         absl::FunctionRef<void()> pause) {
  constexpr Bytes kStep = KiB(512);
  std::string header(store_id);
  AppendBinary(header, identity.space);
  AppendBinary(header, identity.generation);
  AppendBinary(header, identity.slot);
  AppendBinary(header, identity.size.count());
  AppendBinary(header, static_cast<uint8_t>(identity.key.size()));
  header += identity.key;

  XXH3_state_t state{};
  XXH3_64bits_reset(&state);
  XXH3_64bits_update(&state, header.data(), header.size());
  ExtentCursor cursor(extents);
  for (Bytes left = identity.size; left > Bytes(0);) {
    const Extent piece = cursor.Take(std::min(left, kStep));
    XXH3_64bits_update(&state, base + piece.offset.count(), piece.size.count());
    left -= piece.size;
    pause();
  }
  return XXH3_64bits_digest(&state);
}

std::string WithChecksum(std::string record) {
  AppendBinary(record, uint64_t{XXH3_64bits(record.data(), record.size())});
  return record;
}

bool StripChecksum(std::string_view& record) {
  if (record.size() < sizeof(uint64_t)) return false;
  const std::string_view whole = record;
  record.remove_suffix(sizeof(uint64_t));
  return WithChecksum(std::string(record)) == whole;
}

}  // namespace kvtier
