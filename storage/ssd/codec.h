// The lossless SSD codec. The high bytes of 16-bit floats, which hold the sign and the exponent,
// take few values, while the low bytes are close to random; so the two are compressed apart. Bytes
// of any other kind come back unchanged too. docs/reference/disk-format.md gives the format.
#pragma once

#include <memory>
#include <optional>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "storage/extent.h"

namespace kvtier {

// Whole pages, fit for direct I/O.
struct EncodedSegment {
  std::shared_ptr<std::byte> data;
  Bytes size;
};

// Both call `pause` every few hundred microseconds, and it may use the codec itself.

// Encodes the pages at `extents` from `base`. Gives no value if that would save less than a
// sixteenth, or if memory is short.
std::optional<EncodedSegment> Encode(const std::byte* base, const ExtentList& extents,
                                     absl::FunctionRef<void()> pause);

// Decodes in place, so that a restore needs no memory beyond the arena: the encoding is the last
// `stored` bytes of `extents`. Damage gives kDataLoss or wrong bytes, but no access beyond them.
absl::Status Decode(std::byte* base, const ExtentList& extents, Bytes stored,
                    absl::FunctionRef<void()> pause);

}  // namespace kvtier
