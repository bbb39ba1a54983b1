#include "daemon/telemetry/live_sizing.h"

namespace kvtier::daemon {

void LiveSizing::Requested(const SizingFacts& facts, const AcquireCall& call,
                           const Acquired& acquired) {
  if (acquired.repeated) return;
  const SampledPrompt prompt(facts.space, call.chain.keys, facts.position);
  const RealAnswer answer{call.have, call.tail, acquired.hit, acquired.miss.reason,
                          facts.published};
  const Lock lock(mutex_);
  estimator_.Requested(prompt, answer, facts.sizes, Clock::now());
}

void LiveSizing::Published(const SizingFacts& facts, const PublishCall& call) {
  if (call.segments.empty()) return;
  const auto [first, last] = std::ranges::minmax(call.segments, {}, &SegmentRef::position);
  PositionSize size = facts.position;
  // In an empty namespace, this shard's segments are all there is to go by.
  if (size.bytes == Bytes(0)) {
    for (const SegmentRef& segment : call.segments) size.bytes += segment.size;
    size.bytes = size.bytes / (last.position - first.position + 1);
  }
  const SampledPrompt prompt(facts.space, call.chain.keys.First(last.position + 1), size);
  const Lock lock(mutex_);
  estimator_.Published(prompt);
}

Sizing LiveSizing::Estimate(TierSizes sizes) {
  const Lock lock(mutex_);
  return estimator_.Estimate(sizes, Clock::now());
}

}  // namespace kvtier::daemon
