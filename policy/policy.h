// A policy ranks segments; the cache core decides which of them may leave at all. So budgets,
// leases, holds and the leaves-first rule hold under every policy. Policies do no I/O, read no
// clock and start no thread.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string_view>

#include "absl/status/statusor.h"

namespace kvtier {

// Small and dense, so it can index an array. Reused once its segment is gone.
enum class SegmentId : uint32_t {};

// The sets from which the core takes victims.
enum class Pool : uint8_t {
  kRam,
  // Leased segments that the SSD also holds. They leave RAM only when nothing else can.
  kLeasedRam,
  kSsd,
  // Only in RAM, but with descendants on the SSD. They can leave RAM once they are written.
  kStrandedRam,
  kGpu,
};
inline constexpr size_t kPoolCount = 5;

class Policy {
 public:
  virtual ~Policy() = default;

  // A segment was published or recovered. Recovered segments come oldest first.
  virtual void Add(SegmentId segment) = 0;
  // A request passed through these stored segments, given in prompt order.
  virtual void Use(std::span<const SegmentId> chain) = 0;

  // Calls alternate for each pool and segment. A segment leaves every pool before its id is reused.
  virtual void Enter(Pool pool, SegmentId segment) = 0;
  virtual void Leave(Pool pool, SegmentId segment) = 0;

  // The member of `pool` that is least worth keeping.
  virtual std::optional<SegmentId> Victim(Pool pool) const = 0;
};

absl::StatusOr<std::unique_ptr<Policy>> MakePolicy(std::string_view name);

}  // namespace kvtier
