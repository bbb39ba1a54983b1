#pragma once

#include <optional>
#include <vector>

#include "kvtier/results.h"
#include "policy/sizing/hit_curve.h"
#include "policy/sizing/reuse_sample.h"
#include "policy/types.h"

namespace kvtier {

// The room for segments.
struct TierSizes {
  Bytes ram;
  Bytes ssd;
};

// A prompt as the estimator sees it. Making one hashes the keys, which needs no lock.
struct SampledPrompt {
  // Prompts can share positions only if they have the same `space`.
  SampledPrompt(uint64_t space, KeySpan prompt, PositionSize of_position);

  std::vector<uint64_t> keys;
  PositionSize size;
};

using PerMissReason = EnumArray<MissReason, kMissReasonCount, double>;

// Segments since the start.
struct PublishTotals {
  uint64_t offered = 0;
  uint64_t lost = 0;  // Their publish ran out of time, or they left RAM before their write.
};

// How the real cache answered a request.
struct RealAnswer {
  uint32_t have = 0;  // The positions that the engine had already. They count for nothing.
  Tokens tail;
  Hit hit;
  MissReason miss = MissReason::kNone;
  PublishTotals published;  // Until then.
};

// Rates are shares of the requested tokens.
struct SizeEstimate {
  double scale = 1;  // Of both tiers.
  TierSizes sizes;
  double hit_rate = 0;
  double ram_hit_rate = 0;  // The part that needs no SSD read.
};

struct Sizing {
  static constexpr std::array kScales = {0.5, 1.0, 2.0, 4.0};
  static constexpr uint64_t kLeastRequests = 200;
  static constexpr double kEnoughOfAllHits = 0.95;

  // The SSD's speed limits the hit rate then, which the estimates know nothing of.
  bool loses_publishes() const { return lost_publishes >= 0.1; }

  uint64_t requests = 0;  // Old ones count for less than one.
  // At each of kScales; the second is measured. Empty with fewer than
  // kLeastRequests.
  std::vector<SizeEstimate> estimates;
  PerMissReason misses;       // Shares of the requests that looked a segment up.
  double lost_publishes = 0;  // A share of the offered segments. Zero without an SSD.
  double times_filled = 0;  // The distinct bytes published, as a multiple of what the cache holds.
  double gain_beyond = 0;   // What an unlimited cache would add to the last estimate.

  // These come from the sample alone.
  double lru_hit_rate = 0;  // At the present size.
  double unlimited_hit_rate = 0;
  Bytes enough;  // A round size at which LRU gets kEnoughOfAllHits. Zero without hits.
};

// Estimates what the hit rate of recent requests would have been with tiers of other sizes. A
// ReuseSample gives the shape of the curve, and the measured hit rate gives its height, so what the
// sample cannot know, such as what the SSD held at the start, does not distort the estimates.
//
// Not thread-safe.
class SizeEstimator {
 public:
  // If it `forgets`, the weight of earlier requests halves every day and every 65,536 requests.
  SizeEstimator(PolicyKind policy, bool forgets) : policy_(policy), forgets_(forgets) {}

  // When the sizes change by more than an eighth, the counts start again. The sample stays.
  void Requested(const SampledPrompt& prompt, const RealAnswer& answer, TierSizes sizes, Time now);
  // A worker offered the prompt's last position, whether or not the cache took it.
  void Published(const SampledPrompt& prompt);

  Sizing Estimate(TierSizes sizes, Time now);

 private:
  struct Counts {
    void Halve();

    HitCurve curve;
    double requests = 0;
    double lookups = 0;  // The requests that lacked a whole segment.
    double tokens = 0;
    double hits = 0;
    double ram_hits = 0;
    double offered = 0;
    double lost = 0;
    PerMissReason misses;
  };

  void Advance(TierSizes sizes, Time now);
  Bytes HeldIn(TierSizes sizes) const;
  // The hits at `other` bytes, given that `measured` were those at `size`.
  double Project(double measured, Bytes size, Bytes other) const;

  const PolicyKind policy_;
  const bool forgets_;
  ReuseSample sample_;
  Counts counts_;
  TierSizes sizes_;
  PublishTotals published_;
  std::optional<Time> halved_;
  uint64_t since_halving_ = 0;
};

}  // namespace kvtier
