#pragma once

#include <array>
#include <cstdint>

#include "absl/container/flat_hash_map.h"
#include "base/enum_array.h"
#include "base/mutex.h"
#include "daemon/cache/orders.h"
#include "daemon/telemetry/criteria.h"
#include "daemon/telemetry/recent.h"
#include "kvtier/report.h"

namespace kvtier::daemon {

// The histogram buckets' upper bounds in seconds. They include `kvtier check`'s default limits,
// and the longest time for which the core's lock should be held.
inline constexpr double kLongHoldSeconds = 2e-4;
inline constexpr std::array kLatencyBounds = {1e-5, 3e-5, 1e-4, kLongHoldSeconds,
                                              3e-4, 1e-3, 3e-3, 0.01,
                                              0.02, 0.03, 0.05, 0.1,
                                              0.15, 0.2,  0.5,  1.0,
                                              2.0,  5.0,  10.0, 30.0};

struct Histogram {
  void Add(Duration time, uint64_t samples = 1);
  // `bound` is one of kLatencyBounds.
  uint64_t CountOver(double bound) const;

  std::array<uint64_t, kLatencyBounds.size() + 1>
      buckets{};  // Not cumulative; the last has no bound.
  uint64_t count = 0;
  double sum = 0;
};

enum class TierOp : uint8_t { kRead, kWrite };
inline constexpr std::array kTierOps = {TierOp::kRead, TierOp::kWrite};

inline std::string_view Name(TierOp op) { return NameFrom(op, {"read", "write"}); }

template <typename Value>
using PerOp = EnumArray<TierOp, kTierOps.size(), Value>;
template <typename Value>
using PerTierAndOp = PerTier<PerOp<Value>>;

// Segments that are transferred together. `from` or `to` is empty where it is a worker's memory.
struct Movement {
  std::optional<Tier> from;
  std::optional<Tier> to;
  Cause cause = Cause::kRequest;
  uint64_t segments = 1;
  Bytes bytes;
  Time since;  // When the transfer was requested, so its latency includes queueing.
};

// How a movement went. Times are for all of its segments together.
struct Completion {
  bool succeeded = true;
  Timings phases;
  Duration device{};  // At the SSD or on a GPU.
  Duration host{};    // On a CPU, copying or computing checksums.
  bool copied = false;
  // For a transfer between RAM and the SSD, the part of the latency that is charged to RAM, so that
  // a slow disk does not make RAM look slow.
  std::optional<Duration> ram_latency;
  // The worker gave up before the transfer was made, so the meter does not count it.
  bool abandoned = false;
  std::optional<Bytes> on_ssd;  // The size on the SSD, which compression may reduce.
};

// Records every transfer, whatever caused it. Begin is called as soon as a transfer is ordered, so
// a transfer that hangs is visible too.
//
// Thread-safe.
class Meter {
 public:
  struct Io {
    Histogram latency;
    Duration device{};
    Duration host{};
    Bytes bytes;
    uint64_t errors = 0;
  };

  // From workers' reports.
  struct Serving {
    Histogram ttft;
    Histogram tpot;
    Histogram decode_events;
    Duration prefill_time{};
    Tokens prefill_tokens;
    Tokens output_tokens;
    uint64_t good_requests = 0;
    Tokens good_output_tokens;
  };

  struct Totals {
    Bytes BytesOf(Tier tier, TierOp op) const;

    PerTierAndOp<EnumArray<Cause, kCauseCount, Io>> io;
    PerOp<Io> remote;
    EnumArray<Phase, kPhaseCount, Histogram> phases;
    Bytes copied;
    Serving serving;
    PerTierAndOp<uint64_t> queued_segments;
    Bytes reading_ahead;
  };

  struct Window {
    PerTierAndOp<LatencySketch> finished;
    std::vector<Movement> running;
    LookupTotals lookups;
    PerOp<LatencySketch> remote;
  };

  enum class Ticket : uint64_t {};

  explicit Meter(const Criteria& criteria) : criteria_(criteria), recent_(criteria.window) {}

  // One transfer has several movements only if its segments come from several tiers.
  using Movements = absl::InlinedVector<Movement, 1>;
  Ticket Begin(Movements movements);
  void End(Ticket ticket, const Completion& completion, Time now);
  void Record(const Movement& movement, const Completion& completion, Time now) {
    End(Begin({movement}), completion, now);
  }

  // One object that was fetched from the shared store or uploaded to it. Without a latency, it has
  // failed. Such a transfer always ends soon, so it needs no Begin.
  void RecordRemote(TierOp op, std::optional<Duration> latency, Bytes bytes);
  void RecordPhase(Phase phase, Duration time);
  // `counters` are the cache core's running totals. The meter records their growth.
  void RecordCounters(const CacheCounters& counters, Time now);

  void RecordReport(const RequestReport& report);

  Criteria criteria() const;
  // Replaces the criteria, except for `window` and `has_remote`, which are fixed at construction.
  void SetLimits(Criteria criteria);

  Totals Read() const;
  Window ReadWindow(Time now) const;

 private:
  struct Sums {
    Sums& operator+=(const Sums& other);

    PerTierAndOp<LatencySketch> latencies;
    PerOp<LatencySketch> remote;
    LookupTotals lookups;
  };

  void RecordSide(Tier tier, TierOp op, const Movement& movement, const Completion& completion,
                  double share, Time now) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  mutable Mutex mutex_;
  Criteria criteria_ ABSL_GUARDED_BY(mutex_);
  Totals totals_ ABSL_GUARDED_BY(mutex_);
  Recent<Sums> recent_ ABSL_GUARDED_BY(mutex_);
  uint64_t dropped_writes_seen_ ABSL_GUARDED_BY(mutex_) = 0;
  LookupTotals lookups_seen_ ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_map<Ticket, Movements> running_ ABSL_GUARDED_BY(mutex_);
  uint64_t tickets_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace kvtier::daemon
