// What the cache core counts.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "base/enum_array.h"

namespace kvtier::daemon {

// An event with its reason; docs/operating/metrics.md explains each.
enum class Tally : uint8_t {
  kHit,
  kPartialHitOtherTier,
  kPartialHitPrefixEnds,
  kMissOtherTier,
  kMissNotStored,
  kMissDeclined,
  kRefusedNoRoom,
  kRefusedAbandoned,
  kRefusedByPolicy,
  kRefusedTooLarge,
  kRefusedAncestorMissing,
  kRefusedRamNeeded,
  kRefusedRemoved,
  kRefusedTenantLimit,
  kAdmittedPublish,
  kAdmittedWriteBehind,
  kAdmittedDemotion,
  kPromotedRequest,
  kPromotedReadAhead,
  kDemotedCapacity,
  kEvictedCapacity,
  kEvictedAhead,
  kEvictedEntryLimit,
  kEvictedTenantLimit,
  kEvictedByOperator,
  kEvictedDamaged,
  kEvictedLastCopyGone,
  kEvictedDeviceError,
  kColdNotStored,
  kColdSlowerThanPrefill,
  kColdQueueTooLong,
  kColdLeaseGone,
  kColdDamaged,
  kColdReadError,
  kColdNoRoom,
  kColdCancelled,
  kColdDeviceError,
};

struct TallyName {
  bool AppliesTo(Tier tier) const { return tiers.find(Name(tier)) != std::string_view::npos; }

  Tally tally;
  std::string_view event;
  std::string_view reason;
  std::string_view tiers;
};

inline constexpr std::array<TallyName, Index(Tally::kColdDeviceError) + 1> kTallyNames = {{
    {Tally::kHit, "hit", "all_positions", "gpu ram ssd"},
    {Tally::kPartialHitOtherTier, "partial_hit", "other_tier", "gpu ram ssd"},
    {Tally::kPartialHitPrefixEnds, "partial_hit", "prefix_ends", "gpu ram ssd"},
    {Tally::kMissOtherTier, "miss", "other_tier", "gpu ram ssd"},
    {Tally::kMissNotStored, "miss", "not_stored", "gpu ram ssd"},
    {Tally::kMissDeclined, "miss", "declined", "gpu ram ssd"},
    {Tally::kRefusedNoRoom, "refusal", "no_room", "gpu ram ssd"},
    {Tally::kRefusedAbandoned, "refusal", "abandoned", "ram"},
    {Tally::kRefusedByPolicy, "refusal", "policy", "gpu ram ssd"},
    {Tally::kRefusedTooLarge, "refusal", "too_large", "ssd"},
    {Tally::kRefusedAncestorMissing, "refusal", "ancestor_missing", "ssd"},
    {Tally::kRefusedRamNeeded, "refusal", "ram_needed", "ssd"},
    {Tally::kRefusedRemoved, "refusal", "operator", "ssd"},
    {Tally::kRefusedTenantLimit, "refusal", "tenant_limit", "ssd"},
    {Tally::kAdmittedPublish, "admission", "publish", "ram"},
    {Tally::kAdmittedWriteBehind, "admission", "write_behind", "ssd"},
    {Tally::kAdmittedDemotion, "admission", "demotion", "ssd"},
    {Tally::kPromotedRequest, "promotion", "request", "gpu ram"},
    {Tally::kPromotedReadAhead, "promotion", "read_ahead", "ram"},
    {Tally::kDemotedCapacity, "demotion", "capacity", "gpu ram"},
    {Tally::kEvictedCapacity, "eviction", "capacity", "ram ssd"},
    {Tally::kEvictedAhead, "eviction", "headroom", "ssd"},
    {Tally::kEvictedEntryLimit, "eviction", "entry_limit", "ram ssd"},
    {Tally::kEvictedTenantLimit, "eviction", "tenant_limit", "ram ssd"},
    {Tally::kEvictedByOperator, "eviction", "operator", "ram ssd"},
    {Tally::kEvictedDamaged, "eviction", "damaged", "ssd"},
    {Tally::kEvictedLastCopyGone, "eviction", "last_copy_gone", "gpu"},
    {Tally::kEvictedDeviceError, "eviction", "device_error", "gpu ssd"},
    {Tally::kColdNotStored, "cold_fallback", "not_stored", "ram"},
    {Tally::kColdSlowerThanPrefill, "cold_fallback", "slower_than_prefill", "ram ssd"},
    {Tally::kColdQueueTooLong, "cold_fallback", "queue_too_long", "ram ssd"},
    {Tally::kColdLeaseGone, "cold_fallback", "lease_gone", "ram"},
    {Tally::kColdDamaged, "cold_fallback", "damaged", "ssd"},
    {Tally::kColdReadError, "cold_fallback", "read_error", "ssd"},
    {Tally::kColdNoRoom, "cold_fallback", "no_room", "ram"},
    {Tally::kColdCancelled, "cold_fallback", "cancelled", "ram"},
    {Tally::kColdDeviceError, "cold_fallback", "device_error", "ram"},
}};

struct TierCounters {
  // Segments that left to make room.
  uint64_t displaced() const {
    return tallies[Tally::kDemotedCapacity] + tallies[Tally::kEvictedCapacity] +
           tallies[Tally::kEvictedAhead] + tallies[Tally::kEvictedEntryLimit] +
           tallies[Tally::kEvictedTenantLimit];
  }

  Tokens hit_tokens;
  uint64_t segments = 0;
  Bytes allocated;
  EnumArray<Tally, kTallyNames.size(), uint64_t> tallies;
};

struct CacheCounters {
  void Count(Tier tier, Tally tally, uint64_t count = 1) { tiers[tier].tallies[tally] += count; }

  Tokens hit_tokens() const {
    return tiers[Tier::kGpu].hit_tokens + tiers[Tier::kRam].hit_tokens +
           tiers[Tier::kSsd].hit_tokens;
  }
  Tokens suffix_tokens() const { return requested_tokens - hit_tokens() + lost_tokens; }

  uint64_t requests = 0;
  Tokens requested_tokens;
  EnumArray<MissReason, kMissReasonCount, uint64_t> misses;
  Tokens restored_tokens;
  Tokens lost_tokens;  // Of hits whose restore ended short.
  Bytes offered;
  Bytes delivered;
  Bytes transient;
  Bytes transient_peak;
  Duration blocked{};
  uint64_t revoked_claims = 0;
  uint64_t overdue_segments = 0;  // Of publishes that passed their deadline.
  Bytes removed_from_ssd;         // For an operator.
  PerTier<TierCounters> tiers;
};

}  // namespace kvtier::daemon
