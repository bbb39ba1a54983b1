#include "policy/history.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace kvtier {
namespace {

constexpr size_t kMostCohorts = 1 << 18;
constexpr uint64_t kMostCounted = (1 << 10) - 1;
constexpr uint32_t kDeepest = (1 << 23) - 1;

// Requests that come at one instant still have an order.
constexpr double kLeastSecondsPerRequest = 1e-4;
// The ranks of one engine may each ask for a new prompt, within this time and before any publishes.
constexpr double kRanksApartSeconds = 0.05;
constexpr size_t kRequestsPerFit = 32;
constexpr double kHalfLifeRequests = 16384;
constexpr double kHalfLifeSeconds = 12 * 3600;

// A class is a level (requests so far, of the position or its conversation), how many new tokens
// the latest request brought, and its pace. Each list gives the upper bounds.
constexpr std::array<uint64_t, 6> kLevels = {0, 1, 2, 4, 11, 40};
constexpr std::array<uint64_t, 4> kGrowths = {512, 2048, 6144, 20480};
// A turn that follows this soon comes from a program, and so will the next.
constexpr double kQuickTurnSeconds = 20;
constexpr size_t kRequestClasses = 2 * (kLevels.size() + 1) * (kGrowths.size() + 1);
constexpr auto kLeftBehind = static_cast<ReuseClass>(kRequestClasses);
constexpr auto kRecovered = static_cast<ReuseClass>(kRequestClasses + 1);
static_assert(kRequestClasses + 2 <= kReuseClasses);

// The positions of a prompt return together, so they are fewer samples than their number.
float WeightIn(size_t positions) { return 1 / std::sqrt(static_cast<float>(positions)); }
constexpr size_t kTypicalPositions = 256;

size_t BandOf(uint64_t value, const auto& bounds) {
  return std::lower_bound(bounds.begin(), bounds.end(), value) - bounds.begin();
}

ReuseClass ClassFor(const History::Position& position, Tokens growth, bool quick) {
  const uint64_t level = std::max<uint64_t>(position.turn, position.uses - 1);
  return static_cast<ReuseClass>(((quick ? kLevels.size() + 1 : 0) + BandOf(level, kLevels)) *
                                     (kGrowths.size() + 1) +
                                 BandOf(growth.count(), kGrowths));
}

// A second child is an edit or a retry within one conversation. With a third, the position is the
// end of a system prompt or a document, and what follows it starts anew.
constexpr uint64_t kChildrenOfCommonPrefix = 3;

void AddChild(History::Position& position) {
  position.children = std::min(position.children + 1UL, kChildrenOfCommonPrefix);
}

}  // namespace

uint64_t History::FingerprintOf(SpaceId space, std::string_view key) const {
  return HashOfKey(costs_.serial(space), key);
}

std::optional<History::Position> History::Find(SpaceId space, std::string_view key) const {
  const auto found = keys_.find(FingerprintOf(space, key));
  if (found == keys_.end() || found->second.cohort < first_) return std::nullopt;
  return found->second;
}

std::optional<ReuseClass> History::ClassOf(CohortId cohort) const {
  return cohort < first_ ? std::nullopt : std::optional(cohorts_[cohort - first_].kind);
}

double History::IdleSeconds(CohortId cohort) const {
  return cohort < first_ ? ReuseModel::StartOf(ReuseModel::kAges)
                         : now_ - cohorts_[cohort - first_].since;
}

std::vector<History::Position*> History::Enter(const Prompt& prompt) {
  const size_t count = prompt.keys.size();
  MakeRoom(count);
  std::vector<Position*> positions(count);
  bool added = false;
  for (size_t i = 0; i < count; ++i) {
    const auto [entry, is_new] = keys_.try_emplace(FingerprintOf(prompt.space, prompt.keys[i]));
    positions[i] = &entry->second;
    added = added || is_new;
  }
  // An insertion may have moved the entries.
  for (size_t i = 0; added && i < count; ++i)
    positions[i] = &keys_.find(FingerprintOf(prompt.space, prompt.keys[i]))->second;
  for (Position* position : positions) {
    if (position->cohort < first_) *position = {};
  }
  const uint32_t offset = positions.front()->depth;
  for (size_t i = 0; i < count; ++i) positions[i]->depth = std::min<size_t>(offset + i, kDeepest);
  return positions;
}

ReuseModel::Waiting History::WaitingOf(const Cohort& cohort, uint32_t members) {
  return {cohort.kind, cohort.age, cohort.since, static_cast<double>(cohort.weight) * members};
}

void History::Join(Position& position, ReuseClass kind, float weight, CohortId first_open) {
  if (end() <= first_open || cohorts_.back().kind != kind)
    cohorts_.push_back({.since = now_, .weight = weight, .kind = kind});
  position.cohort = end() - 1;
  ++cohorts_.back().members;
  ++members_;
  model_.BeginWait(WaitingOf(cohorts_.back(), 1), now_);
}

std::optional<History::Abandoned> History::Requested(const Prompt& prompt) {
  if (prompt.keys.size() == 0) return std::nullopt;
  const std::optional<Position> tip = Find(prompt.space, prompt.keys[prompt.keys.size() - 1]);
  if (tip && tip->uses == 1 && tip->offered == 0 && IdleSeconds(tip->cohort) < kRanksApartSeconds)
    return std::nullopt;
  now_ += kLeastSecondsPerRequest;
  Age();
  const std::vector<Position*> positions = Enter(prompt);
  size_t known = 0;
  while (known < positions.size() && positions[known]->uses > 0) ++known;
  for (size_t i = std::max<size_t>(known, 1); i < positions.size(); ++i) {
    if (positions[i]->uses == 0) AddChild(*positions[i - 1]);
  }
  const Position last = known == 0 ? Position{} : *positions[known - 1];
  const uint64_t turn = known == 0 || last.children == kChildrenOfCommonPrefix
                            ? 0
                            : std::min(last.turn + 1UL, kMostCounted);
  const Tokens growth = costs_.facts(prompt.space).tokens_per_segment * (positions.size() - known);
  const bool quick = turn > 0 && IdleSeconds(last.cohort) < kQuickTurnSeconds;

  // Deepest first, so that within a request the head counts as the most recent.
  const CohortId first_open = end();
  const float weight = WeightIn(positions.size());
  for (auto next = positions.rbegin(); next != positions.rend(); ++next) {
    Position& position = **next;
    if (position.uses > 0) {
      model_.EndWait(WaitingOf(At(position.cohort), 1), now_, true);
      --At(position.cohort).members;
      --members_;
    }
    position.turn = turn;
    position.uses = std::min(position.uses + 1UL, kMostCounted);
    Join(position, ClassFor(position, growth, quick), weight, first_open);
  }

  if (++requests_since_fit_ == kRequestsPerFit) {
    model_.Refit(now_, std::exp2(-1.0 * kRequestsPerFit / kHalfLifeRequests -
                                 (now_ - std::exchange(last_fit_, now_)) / kHalfLifeSeconds));
    requests_since_fit_ = 0;
  }
  // A call that starts in mid-chain leaves its own head unnamed, not behind.
  if (turn == 0 || known == positions.size() || positions.front()->depth > 0) return std::nullopt;
  Cohort& earlier = At(last.cohort);
  if (earlier.members == 0 || Index(earlier.kind) >= kRequestClasses) return std::nullopt;
  model_.EndWait(WaitingOf(earlier, earlier.members), now_, false);
  const ReuseClass was = std::exchange(earlier.kind, kLeftBehind);
  model_.BeginWait(WaitingOf(earlier, earlier.members), now_);
  return Abandoned{last.cohort, was};
}

void History::Offered(const Prompt& prompt) {
  if (prompt.keys.size() == 0) return;
  Age();
  const std::vector<Position*> positions = Enter(prompt);
  for (Position* position : positions) position->offered = 1;
  const auto fresh = std::find_if(positions.begin(), positions.end(),
                                  [](const Position* position) { return position->uses == 0; });
  if (fresh == positions.end()) return;
  Position added{.uses = 1, .offered = 1};
  ReuseClass kind = ClassFor(
      added, costs_.facts(prompt.space).tokens_per_segment * (positions.end() - fresh), false);
  if (fresh != positions.begin()) {
    Position& parent = **std::prev(fresh);
    AddChild(parent);
    const ReuseClass continued = At(parent.cohort).kind;
    if (parent.children < kChildrenOfCommonPrefix && Index(continued) < kRequestClasses) {
      added.turn = parent.turn;
      kind = continued;
    }
  }
  const CohortId first_open = end();
  for (auto next = fresh; next != positions.end(); ++next) {
    if ((*next)->uses > 0) continue;
    added.depth = (*next)->depth;
    added.children = std::next(next) == positions.end() ? 0 : 1;
    Join(** next = added, kind, WeightIn(positions.size()), first_open);
  }
}

void History::Recovered(SpaceId space, std::string_view key, std::string_view parent_key,
                        uint32_t reuse) {
  MakeRoom(1);
  const std::optional<Position> parent = Find(space, parent_key);
  Position& position = keys_[FingerprintOf(space, key)];
  if (position.cohort >= first_) return;  // Another group or shard of it came first.
  position = {.uses = std::max<uint64_t>(reuse & kMostCounted, 1),
              .turn = reuse >> 10 & kMostCounted,
              .children = reuse >> 20 & 3,
              .offered = 1,
              .depth = parent ? std::min(parent->depth + 1, kDeepest) : 0};
  // Many cohorts keep the order of writing, which stands in for the order of use.
  const bool has_room = !cohorts_.empty() && cohorts_.back().members < kTypicalPositions;
  Join(position, kRecovered, WeightIn(kTypicalPositions), has_room ? end() - 1 : end());
}

uint32_t History::ReuseOf(SpaceId space, std::string_view key) const {
  const Position position = Find(space, key).value_or(Position());
  return position.uses | position.turn << 10 | position.children << 20;
}

void History::Age() {
  for (size_t age = 0; age < ReuseModel::kAges; ++age) {
    CohortId& next = youngest_end_[age];
    const double outgrown = ReuseModel::StartOf(age + 1);
    for (next = std::max(next, first_); next < end() && now_ - At(next).since >= outgrown; ++next) {
      Cohort& cohort = At(next);
      model_.EndWait(WaitingOf(cohort, cohort.members), cohort.since + outgrown, false);
      if (age + 1 == ReuseModel::kAges) {
        members_ -= cohort.members;
        cohorts_.pop_front();
        ++first_;
      } else {
        ++cohort.age;
        model_.BeginWait(WaitingOf(cohort, cohort.members), cohort.since + outgrown);
      }
    }
  }
}

void History::ForgetOldest() {
  model_.EndWait(WaitingOf(cohorts_.front(), cohorts_.front().members), now_, false);
  members_ -= cohorts_.front().members;
  cohorts_.pop_front();
  ++first_;
}

// A sweep frees an eighth of the table at least, so its cost for each key is constant.
void History::MakeRoom(size_t keys) {
  while (cohorts_.size() >= kMostCohorts) ForgetOldest();
  const bool is_full = keys_.size() + keys > most_keys_;
  if (!is_full && keys_.size() <= 2 * members_) return;
  while (is_full && !cohorts_.empty() && members_ + keys > most_keys_ - most_keys_ / 8)
    ForgetOldest();
  absl::erase_if(keys_, [this](const auto& entry) { return entry.second.cohort < first_; });
}

}  // namespace kvtier
