// The types that the cache core and the policies share. A "space" is a namespace.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "absl/hash/hash.h"
#include "base/enum_array.h"
#include "base/usage.h"
#include "kvtier/keys.h"

namespace kvtier {

// Ids are small enough to index an array, and are reused once the segment or namespace is gone.
enum class SegmentId : uint32_t {};
enum class SpaceId : uint16_t {};
enum class TenantId : uint16_t {};

// Numbers the SSD tier's stores, in the order of their directories.
using StoreId = uint8_t;

// The sets of segments that a policy ranks. The core decides which segments are in each pool, and
// asks the policy for a pool's victim: the member that is least worth keeping.
enum class Pool : uint8_t {
  kRam,  // Segments that may be evicted from RAM now.
  // Leased segments that the SSD also holds. They leave RAM only when nothing else can.
  kLeasedRam,
  kSsd,  // Segments that may be evicted from the SSD now. Each store has its own.
  // Segments that only RAM holds, while later segments of their prompt are on the SSD. Dropping one
  // would make those unreachable, so it must be written before it can leave RAM.
  kUnwrittenAncestors,
  // Has no members, and only selects the GPU tier's costs. The core ranks each GPU's segments.
  kGpu,
  // Segments that the policy has kept off the SSD so far. It is asked again before they leave RAM.
  kProbation,
};
inline constexpr size_t kPoolCount = 6;

// The pools that segments are evicted from have a victim for each tenant, and the core chooses
// among the tenants. Any other pool ranks all segments together, under TenantId 0.
constexpr TenantId RankedUnder(Pool pool, TenantId tenant) {
  return pool == Pool::kRam || pool == Pool::kLeasedRam || pool == Pool::kSsd ? tenant : TenantId{};
}

// What a policy knows of a namespace.
struct SpaceFacts {
  std::string model;
  Tokens tokens_per_segment;
  size_t slots = 1;     // Segments per position, over all groups and shards.
  uint32_t window = 1;  // The longest sliding-attention window, in positions.
  bool has_full_attention = true;
  uint8_t hash = 0;  // Of the namespace's id, so the same after a restart.
  size_t groups = 1;
  TenantId tenant{};
};

// The hash differs between processes. Debian's Abseil hashes a std::string_view slowly.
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
  bool stands_for_prefix = false;  // It belongs to a snapshot or sliding-window group.
};

enum class PolicyKind : uint8_t { kLru, kBenefit };

inline std::string_view Name(PolicyKind kind) { return NameFrom(kind, {"lru", "benefit"}); }

struct PolicyConfig {
  PolicyKind kind = PolicyKind::kLru;
  // The assumed prefill time of a prompt's first token, until workers report measurements.
  Duration prefill_per_token = std::chrono::microseconds(200);
  // Keep to the default costs, whatever is measured, so that decisions can be reproduced.
  bool fixed_costs = false;
  // Assume that restores take no time, for simulations with ideal devices.
  bool free_restores = false;
  Bytes writes_per_day;  // Zero for no limit.
};

}  // namespace kvtier
