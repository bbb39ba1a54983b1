#include "policy/reuse_model.h"

#include <algorithm>
#include <cmath>

#include "absl/container/inlined_vector.h"
#include "base/binary.h"
#include "base/enum_array.h"

namespace kvtier {
namespace {

constexpr size_t kAges = ReuseModel::kAges;

constexpr std::array<uint64_t, kAges + 1> kStarts = [] {
  std::array<uint64_t, kAges + 1> starts{0, 1};
  for (size_t age = 2; age <= kAges; ++age) starts[age] = (starts[age - 1] * 3 + 1) / 2;
  return starts;
}();

// Before any evidence, the rate is this over the idle time.
constexpr float kPriorRate = 0.2F;

// The variances that weights start with: a weight is expected to change the odds by a third or so,
// and to bend their curve by less.
constexpr float kFirstVariance = 0.1F;
constexpr float kFirstKnotVariance = 0.02F;
// No weight counts more than ten thousand reuses, so that the model follows a change.
constexpr float kLeastVariance = 1e-4F;
// What a hint adds to the log-odds until the traffic confirms or refutes it.
constexpr float kFirstTrust = 1;
// Likewise for having come back before.
constexpr float kFirstLoyalty = 0.5F;

// A trait's value selects a row of weights: a level, and a curve that is straight between knots.
constexpr size_t kAgesPerKnot = 4;
constexpr size_t kKnots = kAges / kAgesPerKnot + 1;
constexpr size_t kRowLength = 1 + kKnots;

constexpr size_t kLinks = Index(Link::kCommonPrefix) + 1;
constexpr size_t kBands = 32;
constexpr size_t kSpaceRows = 16;
// Where each trait's rows begin. Most traits have two sets: a length says something else of a first
// turn than of a later one, and a gap says something else of shared positions.
constexpr size_t kRoleRows = 0;
constexpr size_t kHintRows = kRoleRows + 3 * kLinks + 1;
constexpr size_t kNamespaceRows = kHintRows + 2 * kSpaceRows;
constexpr size_t kTurnRows = kNamespaceRows + kSpaceRows;
constexpr size_t kGrowthRows = kTurnRows + kBands;
constexpr size_t kLengthRows = kGrowthRows + 2 * kBands;
constexpr size_t kAnswerRows = kLengthRows + 2 * kBands;
constexpr size_t kLastGapRows = kAnswerRows + 2 * kBands;
constexpr size_t kUsualGapRows = kLastGapRows + kAges;
constexpr size_t kRows = kUsualGapRows + kAges;

// The weights after the rows. A step counts at its age and at all later ones, so an age that
// nothing has reached yet follows the younger ages.
constexpr size_t kSteps = kRows * kRowLength;
constexpr size_t kOwnOfAge = kSteps + kAges;
// By how many ages the idle time is from a gap, since turns tend to come at the pace of earlier
// ones.
constexpr int kFarthest = 8;
constexpr size_t kFromLastGap = kOwnOfAge + kAges;
constexpr size_t kFromUsualGap = kFromLastGap + 2 * kFarthest + 1;
constexpr size_t kWeights = kFromUsualGap + 2 * kFarthest + 1;

// Change the tag with the meaning of a weight.
constexpr std::string_view kTag = "reuse2";
constexpr float kUnitsPerValue = 1024;
constexpr float kUnitsPerHalving = 16;

absl::InlinedVector<size_t, 10> RowsOf(const Traits& traits) {
  const size_t space = traits.space % kSpaceRows;
  if (traits.role == Role::kLeftBehind) return {kRoleRows + 3 * kLinks, kNamespaceRows + space};
  const bool shared = traits.role == Role::kShared;
  const size_t turn = traits.turn < 4 ? traits.turn : (Traits::BandOf(traits.turn) + 3) / 2;
  absl::InlinedVector<size_t, 10> rows = {
      kRoleRows + Index(traits.role) * kLinks + Index(traits.link), kNamespaceRows + space,
      kTurnRows + 2 * turn + (shared ? 1 : 0)};
  if (traits.turn > 0) {
    rows.push_back(kLastGapRows + traits.last_gap / 2 * 2UL + (shared ? 1 : 0));
    rows.push_back(kUsualGapRows + traits.usual_gap / 4 * 2UL + (shared ? 1 : 0));
  }
  if (shared) return rows;
  const size_t later = traits.turn > 0 ? kBands : 0;
  rows.push_back(kGrowthRows + later + traits.growth);
  rows.push_back(kLengthRows + later + traits.length);
  rows.push_back(kAnswerRows + later + traits.answer);
  if (traits.hint != Hint::kNone)
    rows.push_back(kHintRows + 2 * space + (traits.hint == Hint::kEnded ? 1 : 0));
  return rows;
}

size_t Offset(size_t age, size_t gap) {
  return std::clamp(static_cast<int>(age) - static_cast<int>(gap), -kFarthest, kFarthest) +
         kFarthest;
}

float ShareOfNextKnot(size_t age) { return static_cast<float>(age % kAgesPerKnot) / kAgesPerKnot; }

float WidthOf(size_t age) { return static_cast<float>(kStarts[age + 1] - kStarts[age]); }

float ChanceFrom(float sum, size_t age) {
  const float odds = std::exp(std::clamp(sum, -20.0F, 10.0F)) * kPriorRate * WidthOf(age) /
                     static_cast<float>(kStarts[age + 1] + 1);
  return odds / (1 + odds);
}

}  // namespace

uint64_t ReuseModel::StartOf(size_t age) { return kStarts[age]; }

size_t ReuseModel::AgeOf(uint64_t idle) {
  return std::upper_bound(kStarts.begin() + 1, kStarts.end() - 1, idle) - kStarts.begin() - 1;
}

ReuseModel::ReuseModel() : weights_(kWeights, {0, kFirstVariance}) {
  // A role or a hint can change the whole curve, so their knots are as free as other weights.
  for (size_t row = kNamespaceRows; row < kRows; ++row)
    std::fill_n(&weights_[row * kRowLength + 1], kKnots, Weight{0, kFirstKnotVariance});
  for (size_t row = kHintRows; row < kNamespaceRows; ++row)
    weights_[row * kRowLength] = {(row - kHintRows) % 2 == 0 ? kFirstTrust : -kFirstTrust, 1};
  for (size_t row = kTurnRows + 2; row < kGrowthRows; ++row)
    weights_[row * kRowLength].value = kFirstLoyalty;
  weights_[kSteps].variance = 1;
}

void ReuseModel::ForEachTerm(const Traits& traits, size_t age, const auto& visit) {
  const float next = ShareOfNextKnot(age);
  for (const size_t row : RowsOf(traits)) {
    const size_t knot = row * kRowLength + 1 + age / kAgesPerKnot;
    visit(row * kRowLength, 1.0F);
    visit(knot, 1 - next);
    visit(knot + 1, next);
  }
  for (size_t step = 0; step <= age; ++step) visit(kSteps + step, 1.0F);
  visit(kOwnOfAge + age, 1.0F);
  if (traits.turn == 0) return;
  visit(kFromLastGap + Offset(age, traits.last_gap), 1.0F);
  visit(kFromUsualGap + Offset(age, traits.usual_gap / 2), 1.0F);
}

void ReuseModel::Observe(const Traits& traits, size_t age, double reused, double samples) {
  float sum = 0;
  float variance = 0;
  ForEachTerm(traits, age, [&](size_t index, float share) {
    sum += share * weights_[index].value;
    variance += share * share * weights_[index].variance;
  });
  // Newton's method finds the likeliest change to the sum.
  double change = 0;
  float information = 0;
  for (int round = 0; round < 2; ++round) {
    const double chance = ChanceFrom(sum + static_cast<float>(change), age);
    information = static_cast<float>(samples * chance * (1 - chance));
    change += (reused - samples * chance - change / variance) / (information + 1 / variance);
  }
  if (traits.role != Role::kShared) reuses_ += reused;
  const auto gain = static_cast<float>(change / variance);
  ForEachTerm(traits, age, [&](size_t index, float share) {
    Weight& weight = weights_[index];
    weight.value += share * weight.variance * gain;
    weight.variance = std::max(
        weight.variance / (1 + weight.variance * share * share * information), kLeastVariance);
  });
}

// The sums are those of ForEachTerm, arranged so that all ages share the work.
ReuseModel::Forecast ReuseModel::Predict(const Traits& traits, size_t age) const {
  std::array<float, kRowLength> rows{};
  for (const size_t row : RowsOf(traits)) {
    for (size_t i = 0; i < kRowLength; ++i) rows[i] += weights_[row * kRowLength + i].value;
  }
  Forecast forecast;
  forecast.age_ = age;
  float level = rows[0];
  for (size_t at = 0; at < kAges; ++at) {
    level += weights_[kSteps + at].value;
    if (at < age) continue;
    const size_t knot = 1 + at / kAgesPerKnot;
    float sum = level + weights_[kOwnOfAge + at].value + rows[knot] +
                (rows[knot + 1] - rows[knot]) * ShareOfNextKnot(at);
    if (traits.turn > 0) {
      sum += weights_[kFromLastGap + Offset(at, traits.last_gap)].value +
             weights_[kFromUsualGap + Offset(at, traits.usual_gap / 2)].value;
    }
    const double chance = ChanceFrom(sum, at);
    forecast.within_[at] = {chance, WidthOf(at) * (1 - chance / 2)};
  }

  // From the oldest bucket down, a bucket joins the runs after it for as long as they are denser.
  std::array<Outlook, kAges> runs{};
  size_t count = 0;
  for (size_t at = kAges; at-- > age;) {
    Outlook run = forecast.within_[at];
    for (; count > 0 &&
           runs[count - 1].probability * run.stay > run.probability * runs[count - 1].stay;
         --count) {
      const double left = 1 - run.probability;
      run = {run.probability + left * runs[count - 1].probability,
             run.stay + left * runs[count - 1].stay};
    }
    runs[count++] = run;
    forecast.densities_[at] = run.probability / run.stay;
  }
  return forecast;
}

ReuseModel::Outlook ReuseModel::Forecast::At(double rent) const {
  Outlook outlook;
  for (size_t age = age_; age < kAges && densities_[age] >= rent; ++age) {
    const double left = 1 - outlook.probability;
    outlook = {outlook.probability + left * within_[age].probability,
               outlook.stay + left * within_[age].stay};
  }
  return outlook;
}

std::string ReuseModel::Encoded() const {
  std::string encoded(kTag);
  AppendBinary(encoded, static_cast<uint64_t>(reuses_));
  for (const Weight& weight : weights_) {
    AppendBinary(encoded, static_cast<int16_t>(std::lround(std::clamp(weight.value, -30.0F, 30.0F) *
                                                           kUnitsPerValue)));
    AppendBinary(encoded,
                 static_cast<uint8_t>(std::lround(-std::log2(weight.variance) * kUnitsPerHalving)));
  }
  return encoded;
}

bool ReuseModel::Adopt(std::string_view encoded) {
  if (!encoded.starts_with(kTag) || encoded.size() != kTag.size() + sizeof(uint64_t) + 3 * kWeights)
    return false;
  encoded.remove_prefix(kTag.size());
  uint64_t reuses = 0;
  if (!ConsumeBinary(encoded, reuses) || static_cast<double>(reuses) < std::floor(reuses_))
    return false;
  reuses_ = static_cast<double>(reuses);
  int16_t value = 0;
  uint8_t halvings = 0;
  for (size_t i = 0; ConsumeBinary(encoded, value) && ConsumeBinary(encoded, halvings); ++i) {
    weights_[i] = {static_cast<float>(value) / kUnitsPerValue,
                   std::exp2(-static_cast<float>(halvings) / kUnitsPerHalving)};
  }
  return true;
}

}  // namespace kvtier
