#pragma once

#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "kvtier/units.h"

namespace kvtier {

// Reads "8GiB", "8 GB", "8g" or "0.5TiB". KB, MB, GB and TB are powers of 1000; KiB and a bare
// letter are powers of 1024. Only zero may go without a unit.
absl::StatusOr<Bytes> ParseSize(std::string_view text);

// A whole decimal number within the bounds.
absl::StatusOr<uint64_t> ParseCount(std::string_view text, uint64_t least, uint64_t most);

// "512 B", "1.5 GiB".
std::string FormatSize(Bytes size);

}  // namespace kvtier
