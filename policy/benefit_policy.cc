#include "policy/benefit_policy.h"

#include <bit>
#include <cmath>
#include <utility>

namespace kvtier {
namespace {

// A write must promise this share of a usual hit's saving, beyond what it displaces.
constexpr double kWritePrice = 0.08;
// From this chance of reuse on, a new segment is written without waiting in RAM.
constexpr double kLikely = 0.5;
// A spare copy is never worth quite nothing, so that spares still leave in order of reuse.
constexpr double kLeastShareSaved = 1e-6;
constexpr double kKeptPerSegment = 1 - 1.0 / 4096;
constexpr double kKeptPerHit = 1 - 1.0 / 64;
constexpr double kQueueMemorySeconds = 300;
// In a hit's own restore times, so that one stall does not write the SSD off.
constexpr double kLongestQueue = 8;
constexpr double kRentSmoothing = 0.02;
constexpr std::chrono::seconds kScoreLifetime{1};

constexpr size_t kFirstStore = kPoolCount + 1;  // Among the rankings.
constexpr unsigned kDepthBits = 24;
constexpr unsigned kBandBits = 24;
constexpr double kPerGiB = 1 << 30;
constexpr double kPerGiBHour = kPerGiB * 3600;

// Four bands for each doubling.
uint64_t SizeBand(uint32_t size) {
  const unsigned width = std::bit_width(size | 4U);
  return width * 4 + (size >> (width - 3) & 3);
}

Ranking::QueueId FirstQueue(SpaceId space, size_t kind) {
  return (Index(space) * kReuseClasses + kind) << kBandBits;
}

}  // namespace

BenefitPolicy::BenefitPolicy(const PolicyConfig& config, size_t most_remembered, const Costs& costs)
    : costs_(costs), history_(costs, most_remembered), budget_(config.writes_per_day) {
  while (pools_.size() < kPoolCount) AddRanking(static_cast<Pool>(pools_.size()));
  AddRanking(Pool::kRam);
}

void BenefitPolicy::AddRanking(Pool pool) {
  pools_.emplace_back(
      [this, pool](SegmentId segment) { return Score(entries_[Index(segment)], pool); });
}

void BenefitPolicy::AdvanceTo(Time now) {
  const double passed = Seconds(now - std::exchange(now_, now).value_or(now));
  history_.Pass(passed);
  budget_.Accrue(passed);
  // A queue that no hit has met for a while is taken to be gone.
  ssd_seconds_queued_ -=
      (ssd_seconds_queued_ - ssd_seconds_alone_) * std::min(1.0, passed / kQueueMemorySeconds);
  if (now >= scores_expire_) ExpireScores();
}

void BenefitPolicy::ExpireScores() {
  for (Ranking& pool : pools_) pool.Expire();
  scores_expire_ = now_.value_or(Time()) + kScoreLifetime;
}

void BenefitPolicy::Requested(const Prompt& prompt) {
  const std::optional<History::Abandoned> left = history_.Requested(prompt);
  ExpireScores();
  if (!left) return;
  std::vector<SegmentId> members;
  for (const Ranking& pool : pools_) {
    pool.Collect(FirstQueue(prompt.space, Index(left->was)),
                 FirstQueue(prompt.space, Index(left->was) + 1), left->cohort << kDepthBits,
                 (left->cohort + 1) << kDepthBits, members);
  }
  for (const SegmentId member : members) UpdateClass(member);
}

BenefitPolicy::Entry BenefitPolicy::EntryFor(const SegmentFacts& segment) const {
  const auto position = history_.Find(segment.space, segment.key).value_or(History::Position());
  return {.cohort = position.cohort,
          .depth = position.depth,
          .stands_for_prefix = segment.stands_for_prefix,
          .size_units = static_cast<uint32_t>(segment.size / kSizeUnit),
          .space = segment.space,
          .kind = history_.ClassOf(position.cohort).value_or(ReuseClass()),
          .reused = position.uses > 1};
}

void BenefitPolicy::Add(const SegmentFacts& segment) {
  if (Index(segment.id) >= entries_.size()) entries_.resize(Index(segment.id) + 1);
  const Entry& entry = entries_[Index(segment.id)] = EntryFor(segment);
  usual_saving_ = usual_saving_ * kKeptPerSegment + StakesOf(entry, Pool::kSsd).saved();
  usual_weight_ = usual_weight_ * kKeptPerSegment + static_cast<double>(entry.size().count());
}

void BenefitPolicy::Recover(const SegmentFacts& segment, std::string_view parent_key, Usage usage) {
  history_.Recovered(segment.space, segment.key, parent_key, usage.reuse);
  Add(segment);
}

void BenefitPolicy::Use(std::span<const SegmentFacts> chain) {
  for (const SegmentFacts& segment : chain) {
    const Entry entry = EntryFor(segment);
    if (entry.cohort > entries_[Index(segment.id)].cohort) Replace(segment.id, entry);
  }
}

void BenefitPolicy::Replace(SegmentId segment, Entry entry) {
  Entry& old = entries_[Index(segment)];
  const Entry was = old;
  for (size_t pool = 0; pool < kPoolCount; ++pool) {
    if ((was.pools >> pool & 1) != 0) Leave(static_cast<Pool>(pool), segment);
  }
  entry.pools = 0;
  old = entry;
  for (size_t pool = 0; pool < kPoolCount; ++pool) {
    if ((was.pools >> pool & 1) == 0) continue;
    const bool on_ssd = was.spare_in_ram || pool == Index(Pool::kSsd);
    Enter(static_cast<Pool>(pool), segment,
          on_ssd ? std::optional<StoreId>(was.store) : std::nullopt);
  }
}

void BenefitPolicy::UpdateClass(SegmentId segment) {
  Entry entry = entries_[Index(segment)];
  const ReuseClass kind = history_.ClassOf(entry.cohort).value_or(entry.kind);
  if (std::exchange(entry.kind, kind) != kind) Replace(segment, entry);
}

Ranking& BenefitPolicy::RankingOf(const Entry& entry, Pool pool) {
  if (pool != Pool::kSsd)
    return pools_[pool == Pool::kRam && entry.spare_in_ram ? kPoolCount : Index(pool)];
  while (pools_.size() <= kFirstStore + entry.store) AddRanking(Pool::kSsd);
  return pools_[kFirstStore + entry.store];
}

std::optional<SegmentId> BenefitPolicy::Victim(Pool pool, std::optional<StoreId> store) {
  std::optional<SegmentId> last = pools_[Index(pool)].Lowest();
  for (size_t id = 0; pool == Pool::kSsd && kFirstStore + id < pools_.size(); ++id) {
    const auto lowest = store.value_or(id) == id ? pools_[kFirstStore + id].Lowest() : std::nullopt;
    if (!last ||
        (lowest && Score(entries_[Index(*lowest)], pool) < Score(entries_[Index(*last)], pool)))
      last = lowest;
  }
  const std::optional<SegmentId> spare = pool == Pool::kRam ? SpareVictim() : std::nullopt;
  if (!last || !spare) return last ? last : spare;
  return Score(entries_[Index(*last)], pool) < Score(entries_[Index(*spare)], pool) ? last : spare;
}

Ranking::QueueId BenefitPolicy::QueueOf(const Entry& entry) {
  return FirstQueue(entry.space, Index(entry.kind)) | (entry.stands_for_prefix ? 1U << 16 : 0) |
         std::bit_width(entry.depth / 16U) << 8 | SizeBand(entry.size().count());
}

// Within a cohort the deepest counts as the oldest, so every tier keeps a chain's head longest.
Ranking::Member BenefitPolicy::MemberOf(const Entry& entry, SegmentId segment) {
  return {((uint64_t{entry.cohort} + 1) << kDepthBits) - 1 - entry.depth, segment};
}

void BenefitPolicy::Enter(Pool pool, SegmentId segment, std::optional<StoreId> copy) {
  UpdateClass(segment);
  Entry& entry = entries_[Index(segment)];
  entry.pools |= 1U << Index(pool);
  if (pool == Pool::kRam) entry.spare_in_ram = copy.has_value();
  if (pool == Pool::kSsd) entry.store = *copy;
  RankingOf(entry, pool).Insert(QueueOf(entry), MemberOf(entry, segment));
}

void BenefitPolicy::Leave(Pool pool, SegmentId segment) {
  Entry& entry = entries_[Index(segment)];
  entry.pools &= ~(1U << Index(pool));
  RankingOf(entry, pool).Erase(QueueOf(entry), MemberOf(entry, segment));
}

// A position is charged the mean prefill of its prefix, not its own. Deep tokens cost more, but a
// chain leaves tip first, and its cheap head can only go after them. A snapshot or a window
// makes the whole prefix usable, and is charged with that.
BenefitPolicy::Stakes BenefitPolicy::StakesOf(const Entry& entry, Pool pool) const {
  const SpaceFacts& space = costs_.facts(entry.space);
  const uint64_t positions = entry.depth + 1;
  const double prefill =
      costs_.Prefill(entry.space).SecondsFor(Tokens(0), space.tokens_per_segment * positions) /
      static_cast<double>(space.slots * (entry.stands_for_prefix
                                             ? std::min<uint64_t>(space.window, positions)
                                             : positions));
  const auto from = [&](Tier tier) { return costs_.speeds[tier].SecondsFor({1, entry.size()}); };
  // The SSD is priced as routing finds it: with the margin, and behind its usual queue. A mere
  // guess must not keep it empty, or it could never be measured.
  double ssd = from(Tier::kSsd) * kRestoreMargin *
               (ssd_seconds_alone_ == 0 ? 1 : ssd_seconds_queued_ / ssd_seconds_alone_);
  if (costs_.speeds[Tier::kSsd].is_guess()) ssd = std::min(ssd, prefill / 2);
  if (!costs_.ssd_serves) ssd = prefill;
  if (pool == Pool::kSsd) return {prefill, ssd, prefill};
  if (pool == Pool::kGpu) return {prefill, from(Tier::kGpu), std::min(prefill, from(Tier::kRam))};
  const bool spare = pool == Pool::kLeasedRam || (pool == Pool::kRam && entry.spare_in_ram);
  return {prefill, from(Tier::kRam), spare ? std::min(prefill, ssd) : prefill};
}

double BenefitPolicy::Score(const Entry& entry, Pool pool) const {
  const Stakes stakes = StakesOf(entry, pool);
  return history_.model().HitDensity(entry.kind, history_.IdleSeconds(entry.cohort)) *
         std::max(stakes.saved(), kLeastShareSaved * stakes.prefill) /
         static_cast<double>(entry.size().count());
}

Terms BenefitPolicy::TermsOf(const Entry& entry, Pool pool) const {
  const Stakes stakes = StakesOf(entry, pool);
  const double idle = history_.IdleSeconds(entry.cohort);
  const ReuseModel& model = history_.model();
  return {.reuse_probability = model.ReuseProbability(entry.kind, idle),
          .prefill_seconds = stakes.prefill,
          .restore_seconds = stakes.with,
          .score = Score(entry, pool) * kPerGiBHour};
}

Judgement BenefitPolicy::WhyVictim(Pool pool, SegmentId segment) {
  return {true, Reason::kLowestScore, TermsOf(entries_[Index(segment)], pool)};
}

Judgement BenefitPolicy::Outranks(const Entry& entry, const Entry& victim, Pool pool) const {
  Terms terms = TermsOf(entry, pool);
  terms.threshold = Score(victim, pool) * kPerGiBHour;
  const bool yes = terms.score >= terms.threshold;
  return {yes, yes ? Reason::kOutranksVictim : Reason::kOutranked, terms};
}

// A write pays if the hit that it may bring is worth more than the rent for its stay and the wear.
Judgement BenefitPolicy::JudgeWrite(const Entry& entry, Occasion occasion, bool ssd_is_free) {
  const Stakes stakes = StakesOf(entry, Pool::kSsd);
  Terms terms{.prefill_seconds = stakes.prefill, .restore_seconds = stakes.with};
  if (stakes.saved() == 0) {
    avoids_ssd_ = true;
    return {false, Reason::kSlowerThanPrefill, terms};
  }
  if (!budget_.Allows(entry.size())) return {false, Reason::kWriteBudget, terms};
  if (const std::optional<SegmentId> victim =
          ssd_is_free ? std::nullopt : Victim(Pool::kSsd, std::nullopt))
    ssd_rent_ += (Score(entries_[Index(*victim)], Pool::kSsd) - ssd_rent_) * kRentSmoothing;
  const double rent = ssd_is_free ? 0 : ssd_rent_;
  const double saving = stakes.saved() / static_cast<double>(entry.size().count());
  const ReuseModel::Outlook outlook =
      history_.model().OutlookAt(entry.kind, history_.IdleSeconds(entry.cohort), rent / saving);
  const double gain = outlook.probability * saving - outlook.stay * rent;
  const double usual = usual_weight_ == 0 ? saving : usual_saving_ / usual_weight_;
  const double wear = kWritePrice * usual;
  const double price = wear * (budget_.Scarcity() + (ssd_is_free ? 0 : 1));
  terms.reuse_probability = outlook.probability;
  terms.score = gain * kPerGiB;
  terms.threshold = price * kPerGiB;
  if (gain <= price)
    return {false, gain > wear || ssd_is_free ? Reason::kWriteBudget : Reason::kNotWorthAWrite,
            terms};
  if (occasion == Occasion::kLeaving)
    return {true, ssd_is_free ? Reason::kFreeSpace : Reason::kLikelyToReturn, terms};

  if (entry.reused) return {true, Reason::kSecondHit, terms};
  const bool likely = !ssd_is_free && outlook.probability >= kLikely;
  return {likely, likely ? Reason::kLikelyToReturn : Reason::kProbation, terms};
}

Judgement BenefitPolicy::AdmitToSsd(SegmentId segment, Occasion occasion, bool ssd_is_free) {
  UpdateClass(segment);
  return JudgeWrite(entries_[Index(segment)], occasion, ssd_is_free);
}

bool BenefitPolicy::SpendOnWrite(Bytes size) {
  const bool allowed = budget_.Allows(size);
  if (allowed) budget_.Spend(size);
  return allowed;
}

Judgement BenefitPolicy::AdmitToRam(const SegmentFacts& offered, SegmentId victim,
                                    std::optional<bool> ssd_is_free) {
  const Entry entry = EntryFor(offered);
  const Entry& other = entries_[Index(victim)];
  Judgement judgement = Outranks(entry, other, Pool::kRam);
  if (!judgement.yes && ssd_is_free &&
      (JudgeWrite(entry, Occasion::kLeaving, *ssd_is_free).yes ||
       JudgeWrite(other, Occasion::kLeaving, *ssd_is_free).yes)) {
    judgement = {true, Reason::kSsdTakesOne, judgement.terms};
  }
  return judgement;
}

Judgement BenefitPolicy::PromoteToGpu(SegmentId segment, SegmentId victim) {
  return Outranks(entries_[Index(segment)], entries_[Index(victim)], Pool::kGpu);
}

Route BenefitPolicy::ChooseRoute(const Prompt& prompt, uint32_t have,
                                 std::span<const RouteOption> options, Time now) {
  // Such a namespace holds a part of a hit that was judged elsewhere, and cannot be priced alone.
  if (!costs_.facts(prompt.space).has_full_attention) return {options.back().length, {true}};
  const auto first = history_.Find(prompt.space, prompt.keys[0]);
  Route route = CheapestRoute(costs_, now, prompt.space, first ? first->depth : 0, have, options);
  // Only a restore measures RAM, so one is let through now and then.
  for (const RouteOption& option : options) {
    if (option.length > route.length && option.work[Tier::kSsd].segments + option.awaited == 0 &&
        costs_.speeds[Tier::kRam].WantsSample(now)) {
      route.length = option.length;
      route.taken = {true, Reason::kStaleEstimate};
    }
  }
  if (const Work wanted = options.back().work[Tier::kSsd]; wanted.segments > 0) {
    avoids_ssd_ = route.length < options.back().length;
    NoteSsdQueue(wanted, now);
  }
  return route;
}

void BenefitPolicy::NoteSsdQueue(Work wanted, Time now) {
  const TierSpeed& ssd = costs_.speeds[Tier::kSsd];
  const double alone = ssd.SecondsFor(wanted);
  ssd_seconds_alone_ = ssd_seconds_alone_ * kKeptPerHit + alone;
  ssd_seconds_queued_ = ssd_seconds_queued_ * kKeptPerHit + alone +
                        std::min(ssd.QueueSeconds(now), kLongestQueue * alone);
}

}  // namespace kvtier
