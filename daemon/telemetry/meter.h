#pragma once

#include <array>
#include <cstdint>

#include "base/enum_array.h"
#include "base/mutex.h"
#include "daemon/cache/orders.h"

namespace kvtier::daemon {

// Upper bounds in seconds.
inline constexpr std::array kLatencyBounds = {1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 0.01, 0.03,
                                              0.1,  0.15, 0.2,  0.5,  1.0,  3.0,  10.0, 30.0};

struct Histogram {
  void Add(Duration time, uint64_t samples = 1);

  std::array<uint64_t, kLatencyBounds.size() + 1>
      buckets{};  // Not cumulative; the last has no bound.
  uint64_t count = 0;
  double sum = 0;
};

enum class TierOp : uint8_t { kRead, kWrite };
inline constexpr std::array kTierOps = {TierOp::kRead, TierOp::kWrite};

inline std::string_view Name(TierOp op) { return NameFrom(op, {"read", "write"}); }

// Segments that moved together, out of one tier and into another. A worker's memory is no tier.
struct Movement {
  std::optional<Tier> from;
  std::optional<Tier> to;
  Cause cause = Cause::kRequest;
  uint64_t segments = 1;
  Bytes bytes;
  Duration latency{};  // From the order to its completion.
  bool failed = false;
};

// Totals since start-up. Thread-safe.
class Meter {
 public:
  struct Io {
    Histogram latency;
    Bytes bytes;
    uint64_t errors = 0;
  };

  struct Totals {
    Bytes BytesOf(Tier tier, TierOp op) const;

    PerTier<EnumArray<TierOp, kTierOps.size(), EnumArray<Cause, kCauseCount, Io>>> io;
  };

  void Record(const Movement& movement);
  Totals Read() const;

 private:
  mutable Mutex mutex_;
  Totals totals_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace kvtier::daemon
