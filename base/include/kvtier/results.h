// Answers that the daemon gives and the client passes on.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "kvtier/units.h"

namespace kvtier {

// Fastest first.
enum class Tier : uint8_t { kGpu, kRam, kSsd };
inline constexpr std::array kTiers = {Tier::kGpu, Tier::kRam, Tier::kSsd};

// Consecutive positions whose slowest segment is in one tier.
struct TierRun {
  Tier tier = Tier::kRam;
  uint32_t positions = 0;

  bool operator==(const TierRun&) const = default;
};

// How much of a prompt is cached, and in which tiers.
struct Hit {
  // In positions from the start of the chain. On a miss, the length that the engine already had.
  uint32_t length = 0;
  // Covers only the positions beyond those that the engine already had.
  std::vector<TierRun> tiers;

  uint32_t PositionsIn(Tier tier) const;
  bool operator==(const Hit&) const = default;
};

// Why a hit is shorter than what is stored.
enum class Decline : uint8_t { kNone, kSlowerThanPrefill, kQueueTooLong };

// Why the position after a hit could not be served. cache.proto explains each.
enum class MissReason : uint8_t {
  kNone,
  kNeverSeen,
  kEvicted,
  kNotAdmitted,
  kInvalidated,
  kIncomplete,
  kOtherNamespace,
  kUnavailable
};
inline constexpr size_t kMissReasonCount = 8;

struct Miss {
  MissReason reason = MissReason::kNone;
  std::optional<Duration> ago;                // For kEvicted, kNotAdmitted and kInvalidated.
  std::vector<std::string> differing_fields;  // For kOtherNamespace.

  bool operator==(const Miss&) const = default;
};

// Why a restore ended early.
enum class Shortfall : uint8_t { kNone, kDamaged, kReadError, kNoRoom, kCancelled, kDeviceError };

// What became of one published segment.
enum class Outcome : uint8_t {
  kStored,
  kDuplicate,
  kBeingPublished,
  kNoRoom,
  kAbandoned,
  kDeclined
};

enum class Phase : uint8_t {
  kLookup,
  kExport,
  kEncode,
  kQueue,
  kWrite,
  kRead,
  kVerify,
  kDecode,
  kImport,
  kCommit
};
inline constexpr size_t kPhaseCount = 10;

// Time by phase, summed over a request's segments. A phase that did not happen has no value.
class Timings {
 public:
  std::optional<Duration> operator[](Phase phase) const {
    return phases_[static_cast<size_t>(phase)];
  }
  void Add(Phase phase, Duration time);
  void Add(const Timings& other);

 private:
  std::array<std::optional<Duration>, kPhaseCount> phases_;
};

std::string_view Name(Tier tier);
std::string_view Name(Decline decline);
std::string_view Name(MissReason reason);
std::string_view Name(Shortfall shortfall);
std::string_view Name(Outcome outcome);
std::string_view Name(Phase phase);

}  // namespace kvtier
