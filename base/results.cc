#include "kvtier/results.h"

#include "base/enum_array.h"

namespace kvtier {

uint32_t Hit::PositionsIn(Tier tier) const {
  uint32_t positions = 0;
  for (const TierRun& run : tiers) {
    if (run.tier == tier) positions += run.positions;
  }
  return positions;
}

void Timings::Add(Phase phase, Duration time) {
  std::optional<Duration>& total = phases_[Index(phase)];
  total = total.value_or(Duration::zero()) + time;
}

void Timings::Add(const Timings& other) {
  for (size_t i = 0; i < kPhaseCount; ++i) {
    if (other.phases_[i]) Add(static_cast<Phase>(i), *other.phases_[i]);
  }
}

std::string_view Name(Tier tier) { return NameFrom(tier, {"gpu", "ram", "ssd"}); }

std::string_view Name(MissReason reason) {
  return NameFrom(reason, {"none", "never_seen", "evicted", "not_admitted", "invalidated",
                           "incomplete", "other_namespace", "unavailable"});
}

std::string_view Name(Shortfall shortfall) {
  return NameFrom(shortfall,
                  {"none", "damaged", "read_error", "no_room", "cancelled", "device_error"});
}

std::string_view Name(Decline decline) {
  return NameFrom(decline, {"none", "slower_than_prefill", "queue_too_long"});
}

std::string_view Name(Outcome outcome) {
  return NameFrom(outcome,
                  {"stored", "duplicate", "being_published", "no_room", "abandoned", "declined"});
}

std::string_view Name(Phase phase) {
  return NameFrom(phase, {"lookup", "export", "encode", "queue", "write", "read", "verify",
                          "decode", "import", "commit"});
}

}  // namespace kvtier
