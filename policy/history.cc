#include "policy/history.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "base/binary.h"

namespace kvtier {
namespace {

// A cohort's id is the time of its request, followed by its number within the request.
constexpr unsigned kNumberBits = 4;
constexpr CohortId FirstAt(uint64_t time) { return time << kNumberBits; }
constexpr uint64_t TimeOf(CohortId cohort) { return cohort >> kNumberBits; }

constexpr size_t kMostExpiredAtOnce = 32;  // Cohorts; twice what one request can add.
constexpr uint32_t kDeepest = (1 << 17) - 1;
constexpr size_t kMostHalvings = 7;
constexpr Tokens kLengthUnit{16};
// The ranks of one engine may each ask for a new prompt, before any of them publishes it.
constexpr uint64_t kRanksApart = 16;

// A second child is an edit or a retry within one conversation. With a third, the position is the
// end of a system prompt or a document, and what follows it starts anew.
constexpr uint64_t kChildrenOfCommonPrefix = 3;

// ReuseOf's number, from its lowest bits: the traits, the children, the place, and the time.
constexpr unsigned kPlaceShift = Traits::kPackedBits + 2;
constexpr unsigned kTimeShift = kPlaceShift + 2;
constexpr uint64_t kTimesStored = uint64_t{1} << (64 - kTimeShift);
constexpr uint64_t kFarthestAhead = 1 << 15;

void AddChild(Position& position) {
  position.children = std::min(position.children + 1UL, kChildrenOfCommonPrefix);
}

bool IsOwn(const Traits& traits) { return traits.role == Role::kNew || traits.role == Role::kOwn; }

}  // namespace

History::History(const Costs& costs, size_t most_keys, std::function<void(CohortId)> on_change)
    : costs_(costs),
      most_keys_(most_keys),
      on_change_(std::move(on_change)),
      positions_(most_keys) {}

uint64_t History::HashOf(SpaceId space, std::string_view key) const {
  return HashOfKey(costs_.serial(space), key);
}

std::optional<Position> History::Find(uint64_t hash) const {
  const Position* position = positions_.Find(hash);
  return position == nullptr || position->cohort < first_ ? std::nullopt : std::optional(*position);
}

std::optional<Position> History::Find(SpaceId space, std::string_view key) const {
  return Find(HashOf(space, key));
}

History::Chain History::ChainOf(const Prompt& prompt) const {
  Chain chain{prompt.space, std::vector<uint64_t>(prompt.keys.size())};
  for (size_t i = 0; i < chain.hashes.size(); ++i)
    chain.hashes[i] = HashOf(prompt.space, prompt.keys[i]);
  for (const uint64_t hash : chain.hashes) {
    const std::optional<Position> position = Find(hash);
    if (!position) break;
    chain.known.push_back(*position);
  }
  if (!chain.known.empty() && chain.known.size() < chain.hashes.size())
    AddChild(chain.known.back());
  return chain;
}

// A request opens its cohorts before it moves the clock.
uint64_t History::IdleOf(CohortId cohort) const { return now_ - std::min(TimeOf(cohort), now_); }

const Traits* History::TraitsOf(CohortId cohort) const {
  const auto found = cohorts_.find(cohort);
  return found == cohorts_.end() ? nullptr : &found->second.traits;
}

const ReuseModel::Forecast* History::ForecastOf(CohortId cohort) const {
  Memo& memo = memos_[(cohort + TimeOf(cohort) * 3) % memos_.size()];
  if (memo.cohort != cohort || memo.version != version_) {
    const Traits* traits = TraitsOf(cohort);
    if (traits == nullptr) return nullptr;
    memo = {cohort, version_, model_.Predict(*traits, ReuseModel::AgeOf(IdleOf(cohort)))};
  }
  return &memo.forecast;
}

Traits History::NextTurn(CohortId earlier, Traits traits) const {
  const Traits& before = cohorts_.at(earlier).traits;
  traits.turn = std::min(before.turn + 1U, Traits::kMostTurns);
  traits.last_gap = ReuseModel::AgeOf(IdleOf(earlier));
  traits.usual_gap =
      before.turn == 0 ? 2 * traits.last_gap : (before.usual_gap + 1) / 2 + traits.last_gap;
  return traits;
}

// The traits of the request's new positions.
Traits History::TraitsOfRequest(const Chain& chain) const {
  const SpaceFacts& space = costs_.facts(chain.space);
  const auto band = [&](size_t positions) {
    return Traits::BandOf(RoundUp(space.tokens_per_segment * positions, kLengthUnit) / kLengthUnit);
  };
  const size_t added = chain.hashes.size() - chain.known.size();
  Traits traits{
      .growth = band(added),
      .length = band(chain.hashes.size() + (chain.known.empty() ? 0 : chain.known[0].depth)),
      .space = space.hash};
  if (chain.known.empty()) return traits;
  const Position& last = chain.known.back();
  constexpr std::array kByChildren = {Link::kRepeat, Link::kExtension, Link::kFork,
                                      Link::kCommonPrefix};
  traits.link = added == 0 && last.children > 0 ? Link::kPart : kByChildren[last.children];
  return traits.link == Link::kCommonPrefix ? traits : NextTurn(last.cohort, traits);
}

// Returns the cohort of that time with those traits, or the time's last cohort if it has no more
// ids.
CohortId History::Open(uint64_t time, const Traits& traits) {
  CohortId id = std::max(FirstAt(time), first_);
  for (auto next = cohorts_.lower_bound(id); next != cohorts_.end() && TimeOf(next->first) == time;
       ++next) {
    id = next->first + 1;
    if (next->second.traits == traits || TimeOf(id) > time) return next->first;
  }
  cohorts_.emplace(id, Cohort{traits});
  return id;
}

void History::Join(CohortId cohort, uint32_t positions) {
  Cohort& found = cohorts_.at(cohort);
  found.waiting += positions;
  found.joined += positions;
  waiting_ += positions;
}

// Moves the known positions to this request's cohorts. Deepest first, so that the head counts as
// the most recent. Returns the cohort that the deepest one was in.
CohortId History::RenewKnown(Chain& chain, const Traits& request) {
  const CohortId previous = chain.known.back().cohort;
  bool shared = false;
  for (auto next = chain.known.rbegin(); next != chain.known.rend();) {
    const CohortId earlier = next->cohort;
    shared =
        shared || TimeOf(earlier) != TimeOf(previous) || next->children == kChildrenOfCommonPrefix;
    const auto end = std::find_if(next + 1, chain.known.rend(), [&](const Position& position) {
      return position.cohort != earlier ||
             (!shared && position.children == kChildrenOfCommonPrefix);
    });
    const auto count = static_cast<uint32_t>(end - next);
    Cohort& left = cohorts_.at(earlier);
    left.waiting -= count;
    left.reused += count;
    waiting_ -= count;

    Traits traits = request;
    traits.role = Role::kOwn;
    if (shared)
      traits =
          NextTurn(earlier, {.role = Role::kShared, .link = traits.link, .space = traits.space});
    const CohortId cohort = Open(now_ + 1, traits);
    Join(cohort, count);
    for (; next != end; ++next) next->cohort = cohort;
  }
  return previous;
}

// Writes the chain's known positions back, and puts the others in the cohort `of_new`.
void History::Store(const Chain& chain, CohortId of_new, bool offered) {
  const size_t count = chain.hashes.size();
  const uint32_t window = costs_.facts(chain.space).window;
  const size_t offset = chain.known.empty() ? 0 : chain.known[0].depth;
  std::vector<size_t> forks;
  for (size_t i = 0; i < chain.known.size(); ++i) {
    if (chain.known[i].children > 1) forks.push_back(i);
  }
  size_t nearest_end = count - 1;
  for (size_t i = count; i-- > 0;) {
    Position& position = positions_[chain.hashes[i]];
    const bool is_known = i < chain.known.size();
    if (is_known) {
      position = chain.known[i];
    } else {
      // It may be remembered though the head of its prompt is not.
      if (position.cohort >= first_) {
        --cohorts_.at(position.cohort).waiting;
        --waiting_;
      }
      position = Position{.cohort = of_new, .children = i + 1 < count ? 1U : 0U};
    }
    position.depth = std::min<size_t>(offset + i, kDeepest);
    position.offered |= offered ? 1 : 0;
    if (position.children > 1) nearest_end = i;
    if (is_known && offered) continue;
    while (!forks.empty() && forks.back() >= i) forks.pop_back();
    position.halvings_to_fork =
        forks.empty() ? 0
                      : std::min<size_t>(std::bit_width((offset + i + 1) / (i - forks.back())) - 1,
                                         kMostHalvings);
    if (nearest_end - i < window) {
      position.place = Place::kEnd;
    } else if (position.place == Place::kEnd) {
      position.place = Place::kFormerEnd;
    }
  }
}

void History::Requested(const Prompt& prompt) {
  if (prompt.keys.size() == 0) return;
  MakeRoom(prompt.keys.size());
  Chain chain = ChainOf(prompt);
  const size_t added = chain.hashes.size() - chain.known.size();
  if (added == 0 && chain.known.back().offered == 0 &&
      IdleOf(chain.known.back().cohort) < kRanksApart &&
      TraitsOf(chain.known.back().cohort)->role == Role::kNew)
    return;
  const Traits traits = TraitsOfRequest(chain);
  const CohortId of_new = added == 0 ? 0 : Open(now_ + 1, traits);
  if (added > 0) Join(of_new, added);
  const CohortId previous = chain.known.empty() ? 0 : RenewKnown(chain, traits);
  // A call that starts in mid-chain leaves its own head unnamed, not behind.
  if (traits.link == Link::kFork && chain.known[0].depth == 0) {
    ChangeOwnTraits(previous,
                    [](Traits& left) { left = {.role = Role::kLeftBehind, .space = left.space}; });
  }
  Tick();
  Store(chain, of_new, false);
}

void History::Offered(const Prompt& prompt) {
  if (prompt.keys.size() == 0) return;
  MakeRoom(prompt.keys.size());
  const Chain chain = ChainOf(prompt);
  const size_t added = chain.hashes.size() - chain.known.size();
  CohortId of_new = 0;
  if (added > 0) {
    if (!chain.known.empty() && chain.known.back().children == 1) {
      of_new = chain.known.back().cohort;
    } else {
      of_new = Open(now_ + 1, TraitsOfRequest(chain));
      Tick();
    }
    Join(of_new, added);
  }
  Store(chain, of_new, true);
}

void History::Told(SpaceId space, std::string_view last_key, Hint hint, Tokens answer) {
  const std::optional<Position> tip = Find(space, last_key);
  if (!tip) return;
  ChangeOwnTraits(tip->cohort, [&](Traits& traits) {
    if (hint != Hint::kNone) traits.hint = hint;
    if (answer > Tokens(0)) traits.answer = Traits::BandOf(answer.count());
  });
}

// Applies to the cohorts of one request that other conversations do not share. A shared position
// does not tell which request is meant, since any conversation may have been the last to use it.
void History::ChangeOwnTraits(CohortId of_request, const auto& change) {
  const Traits given = *TraitsOf(of_request);
  if (!IsOwn(given)) return;
  for (auto next = cohorts_.lower_bound(FirstAt(TimeOf(of_request)));
       next != cohorts_.end() && TimeOf(next->first) == TimeOf(of_request); ++next) {
    Cohort& cohort = next->second;
    // Recovered cohorts of several namespaces can have one time.
    if (!IsOwn(cohort.traits) || cohort.traits.space != given.space || cohort.waiting == 0)
      continue;
    Teach(cohort, ReuseModel::AgeOf(IdleOf(next->first)), 0);
    change(cohort.traits);
    ++version_;
    on_change_(next->first);
  }
}

// The positions of a cohort come back together, so they count as one sample.
void History::Teach(Cohort& cohort, size_t age, uint32_t not_reused) {
  const double joined = cohort.joined;
  const double reused = std::exchange(cohort.reused, 0);
  if (reused + not_reused > 0)
    model_.Observe(cohort.traits, age, reused / joined, (reused + not_reused) / joined);
}

// Unless its traits change, a cohort reports on an age only when it has outgrown that age, even if
// it came back sooner. Otherwise the model would learn of successes before it learned of failures.
void History::Tick() {
  ++now_;
  ++version_;
  has_served_ = true;
  for (size_t age = 0; age < ReuseModel::kAges; ++age) {
    const uint64_t time = now_ - ReuseModel::StartOf(age + 1);
    if (FirstAt(time + 1) <= cohorts_.begin()->first) break;
    for (auto next = cohorts_.lower_bound(FirstAt(time));
         next != cohorts_.end() && TimeOf(next->first) == time;) {
      Teach(next->second, age, next->second.waiting);
      const CohortId id = next->first;
      next = next->second.waiting == 0 ? cohorts_.erase(next) : std::next(next);
      ++version_;
      on_change_(id);
    }
  }
}

void History::ForgetOldest() {
  const CohortId oldest = cohorts_.begin()->first;
  waiting_ -= cohorts_.begin()->second.waiting;
  cohorts_.erase(cohorts_.begin());
  first_ = oldest + 1;
  ++version_;
  on_change_(oldest);
}

// A sweep starts when an eighth of the table is forgotten, so its cost for each key is constant.
void History::MakeRoom(size_t keys) {
  for (size_t left = kMostExpiredAtOnce;
       left > 0 && !cohorts_.empty() &&
       IdleOf(cohorts_.begin()->first) >= ReuseModel::StartOf(ReuseModel::kAges);
       --left)
    ForgetOldest();
  while (!cohorts_.empty() && waiting_ + keys > most_keys_ - most_keys_ / 8) ForgetOldest();
  if (positions_.size() > 2 * waiting_) positions_.SweepNext(first_);
  while (positions_.size() > waiting_ && positions_.size() + keys > most_keys_)
    positions_.SweepNext(first_);
}

uint64_t History::ReuseOf(SpaceId space, std::string_view key) const {
  const std::optional<Position> position = Find(space, key);
  if (!position) return 0;
  return TraitsOf(position->cohort)->Packed() |
         uint64_t{position->children} << Traits::kPackedBits |
         Index(position->place) << kPlaceShift | TimeOf(position->cohort) << kTimeShift;
}

// `stored` is the low bits of a row's time. Has no value if that time is not from this clock, as
// when a disk first opens after requests have been served.
std::optional<uint64_t> History::IdleSince(uint64_t stored) {
  // Rows are saved more often than the clock, so a row may be ahead of it.
  const uint64_t ahead = (stored - now_) % kTimesStored;
  if (!has_served_ && (!std::exchange(clock_is_set_, true) || ahead < kFarthestAhead))
    now_ += ahead;
  const uint64_t idle = (now_ - stored) % kTimesStored;
  if (!clock_is_set_ || idle >= ReuseModel::StartOf(ReuseModel::kAges)) return std::nullopt;
  return idle;
}

void History::Recovered(SpaceId space, std::string_view key, std::string_view parent_key,
                        uint64_t reuse, Duration idle) {
  const uint64_t hash = HashOf(space, key);
  const std::optional<Position> before = Find(hash);
  if (before && has_served_) return;
  const std::optional<uint64_t> recorded =
      reuse == 0 ? std::nullopt : IdleSince(reuse >> kTimeShift);
  const uint64_t age =
      recorded.value_or(std::min<uint64_t>(idle / std::chrono::seconds(1), kTimesStored));
  // Another group or shard of the position may have been used later.
  if (before && IdleOf(before->cohort) <= age) return;
  if (before) {
    --cohorts_.at(before->cohort).waiting;
    --waiting_;
  }
  // At a start, what is stored matters more than the bound, which it can pass only slightly.
  if (has_served_) MakeRoom(1);
  ++version_;
  const std::optional<Position> parent = Find(space, parent_key);
  const CohortId cohort =
      Open(std::max(now_ - age, TimeOf(first_)), Traits::Unpacked(reuse, costs_.facts(space).hash));
  Join(cohort, 1);
  positions_[hash] = Position{
      .cohort = cohort,
      .depth = parent ? std::min<uint32_t>(parent->depth + 1, kDeepest) : 0U,
      .children = reuse >> Traits::kPackedBits & 3,
      .offered = 1,
      .place = reuse == 0 ? Place::kEnd
                          : std::min(static_cast<Place>(reuse >> kPlaceShift & 3), Place::kEnd)};
}

std::string History::Learned() const {
  std::string learned;
  AppendBinary(learned, now_);
  return learned + model_.Encoded();
}

bool History::Relearn(std::string_view learned) {
  uint64_t time = 0;
  if (!ConsumeBinary(learned, time) || !model_.Adopt(learned)) return false;
  ++version_;
  if (has_served_) return true;
  clock_is_set_ = true;
  // The rows keep only the time's low bits. Dropping the others keeps the ids from running out.
  now_ = std::max(
      now_, kOrigin + (time >= kOrigin + kTimesStored ? kTimesStored : 0) + time % kTimesStored);
  return true;
}

}  // namespace kvtier
