#pragma once

#include <optional>
#include <vector>

#include "policy/prefill_curve.h"
#include "policy/types.h"

namespace kvtier {

// Segments that a tier has to deliver.
struct Work {
  Work& operator+=(Work other) { return *this = {segments + other.segments, bytes + other.bytes}; }
  Work& operator-=(Work other) { return *this = {segments - other.segments, bytes - other.bytes}; }

  uint64_t segments = 0;
  Bytes bytes;
};

// Estimates how fast one tier delivers: the work done, over the time for which the tier was busy.
// So overlapping transfers are not counted twice, and whatever slows the tier is included.
class TierSpeed {
 public:
  TierSpeed() = default;
  TierSpeed(double default_seconds_per_byte, bool fixed)
      : per_byte_(default_seconds_per_byte), fixed_(fixed) {}

  void Begin(Work work, Time now);
  void End(Work work, Time now);

  double SecondsFor(Work work) const;
  // The time until the running and the expected work is done. It grows while the tier is stalled.
  double QueueSeconds(Time now) const;

  Bytes queued() const { return running_.bytes + expected.bytes; }

  bool is_guess() const { return !fixed_ && weight_ == 0; }
  // Whether a transfer started now would refresh an estimate that has gone stale.
  bool WantsSample(Time now) const;

  Work expected;  // Reads that running loads will need, but have not started yet.

 private:
  double per_byte_ = 0;
  bool fixed_ = false;
  Work running_;
  Time last_event_;
  double seconds_ = 0;
  double weight_ = 0;
  double busy_seconds_ = 0;  // Since the tier was last idle.
};

// Estimates of the time that a prefill takes in each namespace, and a restore from each tier.
class Costs {
 public:
  explicit Costs(const PolicyConfig& config);

  SpaceId OpenSpace(SpaceFacts facts);
  void CloseSpace(SpaceId space) { free_ids_.push_back(space); }
  // None of the namespace's segments may be in a pool.
  void SetTenant(SpaceId space, TenantId tenant) { spaces_[Index(space)].facts.tenant = tenant; }
  const SpaceFacts& facts(SpaceId space) const { return spaces_[Index(space)].facts; }
  // Differs between namespaces that have had the same id.
  uint64_t serial(SpaceId space) const { return spaces_[Index(space)].serial; }

  void NotePrefill(SpaceId space, Tokens start, Tokens length, Duration time);
  // The curve fitted to the namespace's reports. A namespace without reports gets the curve of all
  // namespaces together, so that its prefixes do not look cheap, or the default if none has any.
  const PrefillCurve& Prefill(SpaceId space) const;

  std::optional<PrefillCurve> ReportedPrefill(SpaceId space) const {
    const PrefillFit& own = spaces_[Index(space)].fit;
    return own.empty() ? std::nullopt : std::optional(own.curve());
  }
  const PrefillCurve& PrefillOfAll() const { return pooled_.empty() ? default_ : pooled_.curve(); }

  PerTier<TierSpeed> speeds;
  bool ssd_serves = true;

 private:
  struct Space {
    SpaceFacts facts;
    uint64_t serial = 0;
    PrefillFit fit;
  };

  const bool fixed_;
  const PrefillCurve default_;
  PrefillFit pooled_;
  std::vector<Space> spaces_;
  std::vector<SpaceId> free_ids_;
  uint64_t opened_ = 0;
};

}  // namespace kvtier
