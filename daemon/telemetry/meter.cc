#include "daemon/telemetry/meter.h"

#include <algorithm>

namespace kvtier::daemon {

void Histogram::Add(Duration time, uint64_t samples) {
  const double seconds = Seconds(time);
  buckets[std::lower_bound(kLatencyBounds.begin(), kLatencyBounds.end(), seconds) -
          kLatencyBounds.begin()] += samples;
  count += samples;
  sum += seconds * static_cast<double>(samples);
}

Bytes Meter::Totals::BytesOf(Tier tier, TierOp op) const {
  Bytes total;
  for (size_t cause = 0; cause < kCauseCount; ++cause)
    total += io[tier][op][static_cast<Cause>(cause)].bytes;
  return total;
}

void Meter::Record(const Movement& movement) {
  const Lock lock(mutex_);
  for (const TierOp op : kTierOps) {
    const std::optional<Tier> tier = op == TierOp::kRead ? movement.from : movement.to;
    if (!tier) continue;
    Io& io = totals_.io[*tier][op][movement.cause];
    io.latency.Add(movement.latency, movement.segments);
    if (movement.failed) {
      io.errors += movement.segments;
    } else {
      io.bytes += movement.bytes;
    }
  }
}

Meter::Totals Meter::Read() const {
  const Lock lock(mutex_);
  return totals_;
}

}  // namespace kvtier::daemon
