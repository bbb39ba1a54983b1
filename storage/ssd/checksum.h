#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "storage/ssd/index_records.h"

namespace kvtier {

// XXH3 over the store's id, the segment's identity and its bytes, which lie at `extents` from
// `base`. Calls `pause` every few tens of microseconds.
uint64_t SegmentChecksum(
    std::string_view store_id, const SegmentIdentity& identity, const std::byte* base,
    const ExtentList& extents, absl::FunctionRef<void()> pause = [] {});

// A small record followed by its XXH3.
std::string WithChecksum(std::string record);
// Removes that checksum, and says whether it was right.
[[nodiscard]] bool StripChecksum(std::string_view& record);

}  // namespace kvtier
