// Stand-in KV whose every byte follows from its key and its place, the same in every run. So a
// restored segment can be checked without keeping the original.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

namespace kvtier::bench {

// `part` tells apart the payloads of one key, such as its planes, groups or shards.
void FillPayload(std::string_view key, uint64_t part, std::span<std::byte> out);
bool IsPayload(std::string_view key, uint64_t part, std::span<const std::byte> bytes);

}  // namespace kvtier::bench
