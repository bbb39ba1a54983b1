#include "policy/costs.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace kvtier {
namespace {

// Until a tier has been measured, in bytes a second.
constexpr std::array<double, kTiers.size()> kDefaultSpeeds = {200e9, 10e9, 2e9};
// A segment's fixed cost, as the bytes that would take as long.
constexpr Bytes kPerSegment = KiB(32);
// An estimate forgets with the work done, and with time, so that one sample after a pause counts.
constexpr double kBytesRemembered = 1 << 30;
constexpr double kSecondsRemembered = 3;
// Samples are rarer on a slow tier, where they take longer.
constexpr double kShortestSampleInterval = 10;
constexpr double kLongestSampleInterval = 300;
constexpr double kIntervalPerBusySecond = 500;

double WeightOf(Work work) {
  return static_cast<double>((work.bytes + kPerSegment * work.segments).count());
}

}  // namespace

void TierSpeed::Begin(Work work, Time now) {
  if (running_.segments == 0) {
    const double kept = std::exp(-Seconds(now - last_event_) / kSecondsRemembered);
    seconds_ *= kept;
    weight_ *= kept;
    last_event_ = now;
    busy_seconds_ = 0;
  }
  running_ += work;
}

void TierSpeed::End(Work work, Time now) {
  running_ -= work;
  const double busy = Seconds(now - std::exchange(last_event_, now));
  busy_seconds_ += busy;
  if (fixed_) return;
  const double kept = std::exp(-WeightOf(work) / kBytesRemembered - busy / kSecondsRemembered);
  seconds_ = seconds_ * kept + busy;
  weight_ = weight_ * kept + WeightOf(work);
  per_byte_ = seconds_ / weight_;
}

double TierSpeed::SecondsFor(Work work) const { return per_byte_ * WeightOf(work); }

double TierSpeed::QueueSeconds(Time now) const {
  const double stalled = fixed_ || running_.segments == 0 ? 0 : Seconds(now - last_event_);
  return std::max(SecondsFor(running_), stalled) + SecondsFor(expected);
}

bool TierSpeed::WantsSample(Time now) const {
  const double interval = std::clamp(busy_seconds_ * kIntervalPerBusySecond,
                                     kShortestSampleInterval, kLongestSampleInterval);
  return !fixed_ && running_.segments == 0 &&
         (is_guess() || Seconds(now - last_event_) >= interval);
}

Costs::Costs(const PolicyConfig& config)
    : fixed_(config.fixed_costs),
      default_(PrefillCurve::Typical(Seconds(config.prefill_per_token))) {
  for (const Tier tier : kTiers) {
    speeds[tier] = config.free_restores ? TierSpeed(0, true)
                                        : TierSpeed(1 / kDefaultSpeeds[Index(tier)], fixed_);
  }
}

SpaceId Costs::OpenSpace(SpaceFacts facts) {
  if (free_ids_.empty()) {
    free_ids_.push_back(static_cast<SpaceId>(spaces_.size()));
    spaces_.emplace_back();
  }
  const SpaceId id = free_ids_.back();
  free_ids_.pop_back();
  spaces_[Index(id)] = {std::move(facts), ++opened_};
  return id;
}

void Costs::NotePrefill(SpaceId space, Tokens start, Tokens length, Duration time) {
  if (fixed_) return;
  spaces_[Index(space)].fit.Add(start, length, time);
  pooled_.Add(start, length, time);
}

const PrefillCurve& Costs::Prefill(SpaceId space) const {
  const PrefillFit& own = spaces_[Index(space)].fit;
  return own.empty() ? PrefillOfAll() : own.curve();
}

}  // namespace kvtier
