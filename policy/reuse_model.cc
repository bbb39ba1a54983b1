#include "policy/reuse_model.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/binary.h"
#include "base/enum_array.h"

namespace kvtier {
namespace {

constexpr double kFirstBucket = 0.03;
constexpr double kBucketGrowth = 1.45;

const std::array<double, ReuseModel::kAges + 1> kStarts = [] {
  std::array<double, ReuseModel::kAges + 1> starts{0, kFirstBucket};
  for (size_t age = 2; age < starts.size(); ++age) starts[age] = starts[age - 1] * kBucketGrowth;
  return starts;
}();

// Change it with the meaning of a class or an age.
constexpr std::string_view kEvidenceTag = "reuse1";

// Each prior counts as this many reuses.
constexpr double kPooledPriorWeight = 1;
constexpr double kLevelPriorWeight = 3;
constexpr double kShapePriorWeight = 10;
// Before any evidence, the rate is this over the age plus a second.
constexpr double kPriorRate = 0.05;

}  // namespace

double ReuseModel::StartOf(size_t age) { return kStarts[age]; }

size_t ReuseModel::AgeOf(double idle) {
  return std::upper_bound(kStarts.begin() + 1, kStarts.end() - 1, idle) - kStarts.begin() - 1;
}

ReuseModel::ReuseModel() { Refit(0, 1); }

void ReuseModel::BeginWait(const Waiting& waiting, double from) {
  Cell& cell = classes_[Index(waiting.kind)][waiting.age];
  const double entered = waiting.since + StartOf(waiting.age);
  cell.waiting += waiting.weight;
  cell.waiting_since += waiting.weight * entered;
  cell.waited -= waiting.weight * (from - entered);
}

void ReuseModel::EndWait(const Waiting& waiting, double until, bool reused) {
  Cell& cell = classes_[Index(waiting.kind)][waiting.age];
  const double entered = waiting.since + StartOf(waiting.age);
  cell.waiting -= waiting.weight;
  cell.waiting_since -= waiting.weight * entered;
  cell.waited += waiting.weight * (until - entered);
  if (reused) cell.reuses += waiting.weight;
}

double ReuseModel::Exposure(const Cell& cell, double now) {
  return std::max(0.0, cell.waited + cell.waiting * now - cell.waiting_since);
}

void ReuseModel::Refit(double now, double kept) {
  std::array<double, kAges> pooled{};
  for (size_t age = 0; age < kAges; ++age) {
    double reuses = kPooledPriorWeight;
    double exposure = kPooledPriorWeight * (StartOf(age + 1) + 1) / kPriorRate;
    for (Row& row : classes_) {
      Cell& cell = row[age];
      cell.reuses *= kept;
      cell.waited -= (1 - kept) * Exposure(cell, now);
      reuses += cell.reuses;
      exposure += Exposure(cell, now);
    }
    pooled[age] = reuses / exposure;
  }
  for (Row& row : classes_) Fit(row, pooled, now);
}

std::string ReuseModel::Evidence(double now) const {
  std::string evidence(kEvidenceTag);
  for (const Row& row : classes_) {
    for (const Cell& cell : row) {
      for (const double value : {cell.reuses, Exposure(cell, now)})
        AppendBinary(evidence, std::bit_cast<uint32_t>(static_cast<float>(value)));
    }
  }
  return evidence;
}

void ReuseModel::AdoptEvidence(std::string_view evidence, double now) {
  if (!evidence.starts_with(kEvidenceTag) || std::exchange(has_adopted_, true)) return;
  evidence.remove_prefix(kEvidenceTag.size());
  std::array<uint32_t, 2> values{};
  for (Row& row : classes_) {
    for (size_t age = 0; age < kAges && ConsumeBinary(evidence, values); ++age) {
      row[age].reuses += std::bit_cast<float>(values[0]);
      row[age].waited += std::bit_cast<float>(values[1]);
    }
  }
  Refit(now, 1);
}

// The class's prior is the pooled curve, scaled by how many more reuses it has had than that curve
// predicts.
void ReuseModel::Fit(Row& row, const std::array<double, kAges>& pooled, double now) {
  double seen = kLevelPriorWeight;
  double predicted = kLevelPriorWeight;
  for (size_t age = 0; age < kAges; ++age) {
    seen += row[age].reuses;
    predicted += Exposure(row[age], now) * pooled[age];
  }
  for (size_t age = 0; age < kAges; ++age) {
    Cell& cell = row[age];
    const double prior = pooled[age] * seen / predicted;
    const double rate =
        (cell.reuses + kShapePriorWeight) / (Exposure(cell, now) + kShapePriorWeight / prior);
    cell.probability = -std::expm1(-rate * (StartOf(age + 1) - StartOf(age)));
    cell.stay = cell.probability / rate;
  }
  // From the oldest bucket down, a bucket joins the runs after it for as long as they are denser.
  struct Run {
    double probability;
    double stay;
  };
  std::array<Run, kAges> runs{};
  size_t count = 0;
  for (size_t age = kAges; age-- > 0;) {
    Run run{row[age].probability, row[age].stay};
    for (; count > 0 &&
           runs[count - 1].probability * run.stay > run.probability * runs[count - 1].stay;
         --count) {
      const double left = 1 - run.probability;
      run = {run.probability + left * runs[count - 1].probability,
             run.stay + left * runs[count - 1].stay};
    }
    runs[count++] = run;
    row[age].density = run.probability / run.stay;
    row[age].densest_probability = run.probability;
  }
}

double ReuseModel::HitDensity(ReuseClass kind, double idle) const {
  return classes_[Index(kind)][AgeOf(idle)].density;
}

double ReuseModel::ReuseProbability(ReuseClass kind, double idle) const {
  return classes_[Index(kind)][AgeOf(idle)].densest_probability;
}

ReuseModel::Outlook ReuseModel::OutlookAt(ReuseClass kind, double idle, double rent) const {
  const Row& row = classes_[Index(kind)];
  Outlook outlook;
  for (size_t age = AgeOf(idle); age < kAges && row[age].density >= rent; ++age) {
    const double left = 1 - outlook.probability;
    outlook = {outlook.probability + left * row[age].probability,
               outlook.stay + left * row[age].stay};
  }
  return outlook;
}

}  // namespace kvtier
