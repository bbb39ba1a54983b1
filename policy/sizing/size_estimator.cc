#include "policy/sizing/size_estimator.h"

#include <algorithm>
#include <bit>

namespace kvtier {
namespace {

constexpr uint64_t kHalfLifeRequests = 65536;
constexpr std::chrono::hours kHalfLife{24};
// `benefit` hits about as much as the hull of LRU's curve does with this much more room.
constexpr double kBenefitsEdge = 1.2;

Bytes Times(double factor, Bytes size) {
  return Bytes(static_cast<uint64_t>(factor * static_cast<double>(size.count())));
}

bool AreAlike(Bytes a, Bytes b) { return std::max(a, b) - std::min(a, b) <= a / 8; }

// Rounds up to 4, 5, 6 or 7 times a power of two.
Bytes RoundSize(Bytes size) {
  return RoundUp(size, Bytes(std::max<uint64_t>(std::bit_floor(size.count()) / 4, 1)));
}

}  // namespace

SampledPrompt::SampledPrompt(uint64_t space, KeySpan prompt, PositionSize of_position)
    : keys(prompt.size()), size(of_position) {
  for (size_t position = 0; position < keys.size(); ++position)
    keys[position] = HashOfKey(space, prompt[position]);
}

void SizeEstimator::Counts::Halve() {
  curve.Scale(0.5);
  for (double* count : {&requests, &lookups, &tokens, &hits, &ram_hits, &offered, &lost})
    *count /= 2;
  for (size_t index = 0; index < kMissReasonCount; ++index)
    misses[static_cast<MissReason>(index)] /= 2;
}

void SizeEstimator::Advance(TierSizes sizes, Time now) {
  // What was measured at another size says nothing of this one.
  if (!AreAlike(sizes_.ram, sizes.ram) || !AreAlike(sizes_.ssd, sizes.ssd)) {
    counts_ = {};
    sizes_ = sizes;
  }
  if (!forgets_) return;
  if (!halved_) halved_ = now;
  while (now - *halved_ >= kHalfLife || since_halving_ >= kHalfLifeRequests) {
    counts_.Halve();
    halved_ = std::min<Time>(now, *halved_ + kHalfLife);
    since_halving_ = 0;
  }
}

void SizeEstimator::Requested(const SampledPrompt& prompt, const RealAnswer& answer,
                              TierSizes sizes, Time now) {
  Advance(sizes, now);
  // Requests on several threads may come out of order.
  if (answer.published.offered > published_.offered && answer.published.lost >= published_.lost) {
    counts_.offered += static_cast<double>(answer.published.offered - published_.offered);
    counts_.lost += static_cast<double>(answer.published.lost - published_.lost);
    published_ = answer.published;
  }
  // What was missed counts as stored only once it is published, as in the real cache.
  for (const ReuseSample::Reuse& reuse : sample_.Use(prompt.keys, answer.hit.length, prompt.size)) {
    if (reuse.position >= answer.have) counts_.curve.Add(reuse.depth, reuse.tokens);
  }
  const auto tokens_in = [&](size_t positions) {
    return static_cast<double>(prompt.size.tokens.count() * positions);
  };
  const double requested =
      tokens_in(prompt.keys.size() - answer.have) + static_cast<double>(answer.tail.count());
  if (requested == 0) return;
  const uint32_t hit = answer.hit.length - answer.have;
  ++since_halving_;
  ++counts_.requests;
  counts_.lookups += prompt.keys.size() > answer.have ? 1 : 0;
  ++counts_.misses[answer.miss];
  counts_.tokens += requested;
  counts_.hits += tokens_in(hit);
  counts_.ram_hits += tokens_in(hit - answer.hit.PositionsIn(Tier::kSsd));
}

void SizeEstimator::Published(const SampledPrompt& prompt) {
  sample_.Use(prompt.keys, prompt.keys.size(), prompt.size);
}

// `lru` writes every segment at once, so the smaller tier holds only copies.
Bytes SizeEstimator::HeldIn(TierSizes sizes) const {
  return policy_ == PolicyKind::kLru ? std::max(sizes.ram, sizes.ssd) : sizes.ram + sizes.ssd;
}

double SizeEstimator::Project(double measured, Bytes size, Bytes other) const {
  const HitCurve& curve = counts_.curve;
  if (policy_ == PolicyKind::kLru) return measured + (curve.HitsAt(other) - curve.HitsAt(size));
  const double here = curve.BestHitsAt(Times(kBenefitsEdge, size));
  double change = curve.BestHitsAt(Times(kBenefitsEdge, other)) - here;
  // A larger cache wins the same share of the hits that are still to be had as it does on the
  // curve.
  if (const double most = curve.most_hits(); change > 0)
    change *= std::max(most - measured, 0.0) / std::max(most - here, change);
  return measured + change;
}

Sizing SizeEstimator::Estimate(TierSizes sizes, Time now) {
  Advance(sizes, now);
  Sizing sizing{.requests = static_cast<uint64_t>(counts_.requests),
                .times_filled = static_cast<double>(sample_.depth().count()) /
                                static_cast<double>(HeldIn(sizes).count())};
  if (const double most = counts_.curve.most_hits(); most > 0) {
    sizing.lru_hit_rate = std::min(counts_.curve.HitsAt(HeldIn(sizes)) / counts_.tokens, 1.0);
    sizing.unlimited_hit_rate = std::min(most / counts_.tokens, 1.0);
    sizing.enough = RoundSize(counts_.curve.SizeFor(Sizing::kEnoughOfAllHits * most));
  }
  if (sizes.ssd > Bytes(0) && counts_.offered > 0)
    sizing.lost_publishes = std::min(counts_.lost / counts_.offered, 1.0);
  if (sizing.requests < Sizing::kLeastRequests) return sizing;
  for (size_t index = 0; index < kMissReasonCount; ++index) {
    const auto miss = static_cast<MissReason>(index);
    sizing.misses[miss] = counts_.misses[miss] / std::max(counts_.lookups, 1.0);
  }
  for (const double scale : Sizing::kScales) {
    const TierSizes scaled{Times(scale, sizes.ram), Times(scale, sizes.ssd)};
    const double hits =
        std::clamp(Project(counts_.hits, HeldIn(sizes), HeldIn(scaled)), 0.0, counts_.tokens);
    const double ram_hits = std::clamp(Project(counts_.ram_hits, sizes.ram, scaled.ram), 0.0, hits);
    sizing.estimates.push_back({scale, scaled, hits / counts_.tokens, ram_hits / counts_.tokens});
  }
  const double unlimited = Project(counts_.hits, HeldIn(sizes), ReuseSample::kDeepest);
  sizing.gain_beyond = std::min(unlimited / counts_.tokens, 1.0) - sizing.estimates.back().hit_rate;
  return sizing;
}

}  // namespace kvtier
