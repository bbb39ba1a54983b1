// What the cache core and the policies say to each other.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "absl/hash/hash.h"
#include "base/enum_array.h"
#include "kvtier/keys.h"

namespace kvtier {

// Both are small and dense, so they can index an array, and are reused once their owner is gone.
enum class SegmentId : uint32_t {};
enum class SpaceId : uint16_t {};

// The sets from which the core takes victims.
enum class Pool : uint8_t {
  kRam,
  // Leased segments that the SSD also holds. They leave RAM only when nothing else can.
  kLeasedRam,
  kSsd,
  // Only in RAM, but with descendants on the SSD. They can leave RAM once they are written.
  kStrandedRam,
  // Only for pricing. Each GPU has its own victims, so the core keeps their order itself.
  kGpu,
  // Only in RAM, and to be offered to the SSD once more before they leave.
  kProbation,
};
inline constexpr size_t kPoolCount = 6;

// Whether a slower tier has the segment too.
enum class Copy : uint8_t { kLast, kSpare };

// What a policy knows of a namespace.
struct SpaceFacts {
  std::string model;
  Tokens tokens_per_segment;
  size_t slots = 1;     // Segments that share one position's prefill.
  uint32_t window = 1;  // The longest of its trailing windows.
  bool has_full_attention = true;
};

// Differs between processes. Debian's Abseil is slow on std::string_view itself.
inline uint64_t HashOfKey(uint64_t salt, std::string_view key) {
  return absl::HashOf(salt, absl::string_view(key.data(), key.size()));
}

struct Prompt {
  SpaceId space{};
  KeySpan keys;
};

struct SegmentFacts {
  SegmentId id{};  // Unused for a segment that is only being offered.
  SpaceId space{};
  std::string_view key;
  Bytes size;                      // As allocated.
  bool stands_for_prefix = false;  // A snapshot, or part of a window.
};

enum class PolicyKind : uint8_t { kLru, kBenefit };

inline std::string_view Name(PolicyKind kind) { return NameFrom(kind, {"lru", "benefit"}); }

struct PolicyConfig {
  PolicyKind kind = PolicyKind::kLru;
  // For a prompt's first token, until workers report.
  Duration prefill_per_token = std::chrono::microseconds(200);
  // Keep to the default costs, whatever is measured, so that decisions can be reproduced.
  bool fixed_costs = false;
  // For modelled devices that take no time.
  bool free_restores = false;
  Bytes writes_per_day;  // Zero for no limit.
};

}  // namespace kvtier
