#include "policy/benefit_policy.h"

#include <bit>
#include <cmath>
#include <utility>

namespace kvtier {
namespace {

// A write must promise this share of a usual hit's saving, beyond what it displaces.
constexpr double kWritePrice = 0.15;
// Until it has seen this many requests, the policy writes as eagerly as LRU does.
constexpr uint64_t kRequestsToLearn = 256;
constexpr double kLeastShareOfPrice = 1.0 / 32;  // It keeps prompts that never return off the SSD.
constexpr double kReusesToLearn = 80;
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
// A queue's id is its cohort, then 9 bits for the kind of segment, then its tenant.
constexpr unsigned kTenantBits = 8 * sizeof(TenantId);
constexpr unsigned kQueueBits = 9 + kTenantBits;
constexpr double kPerGiB = 1 << 30;
constexpr double kPerGiBThousand = kPerGiB * 1000;  // For each GiB that is kept for 1,000 requests.

// Four bands for each doubling.
uint64_t SizeBand(uint32_t size) {
  const unsigned width = std::bit_width(size | 4U);
  return width * 4 + (size >> (width - 3) & 3);
}

// To about a tenth. Scores that differ by less are noise, and the older segment should go.
float Rounded(double score) {
  constexpr uint32_t kThreeBitsOfFraction = ~0U << 20;
  return std::bit_cast<float>(std::bit_cast<uint32_t>(static_cast<float>(score)) &
                              kThreeBitsOfFraction);
}

}  // namespace

BenefitPolicy::BenefitPolicy(const PolicyConfig& config, size_t most_remembered, const Costs& costs)
    : costs_(costs),
      history_(costs, most_remembered,
               [this](CohortId cohort) {
                 for (Ranking& pool : pools_)
                   pool.Invalidate(cohort << kQueueBits, (cohort + 1) << kQueueBits);
               }),
      budget_(config.writes_per_day) {
  while (pools_.size() < kPoolCount) AddRanking(static_cast<Pool>(pools_.size()));
  AddRanking(Pool::kRam);
}

void BenefitPolicy::AddRanking(Pool pool) {
  pools_.emplace_back(
      [this, pool](SegmentId segment) { return Score(entries_[Index(segment)], pool); });
}

void BenefitPolicy::AdvanceTo(Time now) {
  const double passed = Seconds(now - std::exchange(now_, now).value_or(now));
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
  history_.Requested(prompt);
  ExpireScores();
}

BenefitPolicy::Entry BenefitPolicy::EntryFor(const SegmentFacts& segment) const {
  const Position position = history_.Find(segment.space, segment.key).value_or(Position());
  return Entry{.cohort = position.cohort,
               .depth = position.depth,
               .halvings_to_fork = position.halvings_to_fork,
               .stands_for_prefix = segment.stands_for_prefix,
               .place = segment.stands_for_prefix ? position.place : Place::kEnd,
               .size_units = static_cast<uint32_t>(segment.size / kSizeUnit),
               .space = segment.space};
}

void BenefitPolicy::Add(const SegmentFacts& segment) {
  if (Index(segment.id) >= entries_.size()) entries_.resize(Index(segment.id) + 1);
  const Entry& entry = entries_[Index(segment.id)] = EntryFor(segment);
  usual_saving_ = usual_saving_ * kKeptPerSegment +
                  SavingPerByte(entry, Pool::kSsd) * static_cast<double>(entry.size().count());
  usual_weight_ = usual_weight_ * kKeptPerSegment + static_cast<double>(entry.size().count());
}

void BenefitPolicy::Recover(const SegmentFacts& segment, std::string_view parent_key, Usage usage,
                            UnixTime now) {
  history_.Recovered(segment.space, segment.key, parent_key, usage.reuse, now - usage.last_use);
  Add(segment);
}

void BenefitPolicy::Relearn(std::string_view learned) {
  const std::optional<ResumeRates> rates = ResumeRates::Consume(learned);
  if (rates && history_.Relearn(learned)) resume_rates_ = *rates;
}

void BenefitPolicy::Use(std::span<const SegmentFacts> chain) {
  for (const SegmentFacts& segment : chain) {
    const double positions = entries_[Index(segment.id)].depth + 1.0;
    Renew(segment, std::max(positions / costs_.facts(segment.space).window, 1.0));
  }
}

void BenefitPolicy::Pass(std::span<const SegmentFacts> unused) {
  for (const SegmentFacts& segment : unused) Renew(segment, 0);
}

void BenefitPolicy::Renew(const SegmentFacts& segment, double saved) {
  const Entry was = entries_[Index(segment.id)];
  const Entry entry = EntryFor(segment);
  if (entry.cohort <= was.cohort) return;
  resume_rates_.Observe(was.place, saved);
  for (size_t pool = 0; pool < kPoolCount; ++pool) {
    if ((was.pools >> pool & 1) != 0) Leave(static_cast<Pool>(pool), segment.id);
  }
  entries_[Index(segment.id)] = entry;
  for (size_t pool = 0; pool < kPoolCount; ++pool) {
    if ((was.pools >> pool & 1) == 0) continue;
    const bool on_ssd = was.spare_in_ram || pool == Index(Pool::kSsd);
    Enter(static_cast<Pool>(pool), segment.id,
          on_ssd ? std::optional<StoreId>(was.store) : std::nullopt);
  }
}

Ranking& BenefitPolicy::RankingOf(const Entry& entry, Pool pool) {
  if (pool != Pool::kSsd)
    return pools_[pool == Pool::kRam && entry.spare_in_ram ? kPoolCount : Index(pool)];
  while (pools_.size() <= kFirstStore + entry.store) AddRanking(Pool::kSsd);
  return pools_[kFirstStore + entry.store];
}

std::optional<Ranking::Scored> BenefitPolicy::Lowest(Pool pool, TenantId tenant,
                                                     std::optional<StoreId> store) {
  std::optional<Ranking::Scored> lowest;
  const auto consider = [&](Ranking& ranking) {
    const std::optional<Ranking::Scored> own = ranking.Lowest(tenant);
    if (own &&
        (!lowest || std::pair(own->score, CohortId{entries_[Index(own->id)].cohort}) <
                        std::pair(lowest->score, CohortId{entries_[Index(lowest->id)].cohort})))
      lowest = own;
  };
  if (pool == Pool::kRam) consider(pools_[kPoolCount]);
  consider(pools_[Index(pool)]);
  for (size_t id = 0; pool == Pool::kSsd && kFirstStore + id < pools_.size(); ++id) {
    if (store.value_or(id) == id) consider(pools_[kFirstStore + id]);
  }
  return lowest;
}

std::optional<SegmentId> BenefitPolicy::Victim(Pool pool, TenantId tenant,
                                               std::optional<StoreId> store) {
  const std::optional<Ranking::Scored> lowest = Lowest(pool, tenant, store);
  return lowest ? std::optional(lowest->id) : std::nullopt;
}

bool BenefitPolicy::GoesBefore(Pool pool, SegmentId one, SegmentId other) const {
  const auto rank = [&](const Entry& entry) {
    return std::pair(Score(entry, pool), CohortId{entry.cohort});
  };
  return rank(entries_[Index(one)]) < rank(entries_[Index(other)]);
}

// A spare that is worth far more than the victim stays. Reading it again would keep the SSD from
// writing the victim, and the next spare would have to go too.
std::optional<SegmentId> BenefitPolicy::SpareVictim(TenantId tenant) {
  constexpr float kMostForSpare = 3;
  const std::optional<Ranking::Scored> spare = pools_[kPoolCount].Lowest(tenant);
  if (!spare || spare->score > kMostForSpare * Lowest(Pool::kRam, tenant, std::nullopt)->score)
    return std::nullopt;
  return spare->id;
}

// Within a cohort the deepest goes first, so every tier keeps a chain's head longest.
Ranking::Member BenefitPolicy::MemberOf(const Entry& entry, SegmentId segment) const {
  const uint64_t kind =
      SizeBand(entry.size().count()) << 2 | (entry.stands_for_prefix ? 1 + Index(entry.place) : 0);
  return {uint64_t{entry.cohort} << kQueueBits | kind << kTenantBits | Index(TenantOf(entry)),
          ~static_cast<uint32_t>(entry.depth), segment};
}

void BenefitPolicy::Enter(Pool pool, SegmentId segment, std::optional<StoreId> copy) {
  Entry& entry = entries_[Index(segment)];
  entry.pools |= 1U << Index(pool);
  if (pool == Pool::kRam) entry.spare_in_ram = copy.has_value();
  if (pool == Pool::kSsd) entry.store = *copy;
  RankingOf(entry, pool).Insert(MemberOf(entry, segment), RankedUnder(pool, TenantOf(entry)));
}

void BenefitPolicy::Leave(Pool pool, SegmentId segment) {
  Entry& entry = entries_[Index(segment)];
  entry.pools &= ~(1U << Index(pool));
  RankingOf(entry, pool).Erase(MemberOf(entry, segment));
}

// A position is charged the mean prefill of its prefix, not its own. Deep tokens cost more, but a
// chain leaves tip first, and its cheap head can only go after them. Without the snapshot or window
// at the end of a prompt, no group's segments are of use back to where prompts last parted. So it
// is charged with all of their prefill.
BenefitPolicy::Stakes BenefitPolicy::StakesOf(const Entry& entry, Pool pool) const {
  const SpaceFacts& space = costs_.facts(entry.space);
  const uint64_t positions = entry.depth + 1;
  const bool is_end = entry.stands_for_prefix && entry.place != Place::kMidway;
  const double stood_for =
      is_end ? static_cast<double>(space.groups) *
                   std::max(static_cast<double>(positions >> entry.halvings_to_fork) / space.window,
                            1.0)
             : 1;
  const double prefill =
      costs_.Prefill(entry.space).SecondsFor(Tokens(0), space.tokens_per_segment * positions) *
      stood_for / static_cast<double>(space.slots * positions);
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

// Savings are kept as multiples of this many seconds. So when workers first report what a prefill
// costs, the scores that the rankings hold stay comparable with new ones.
double BenefitPolicy::Unit() const {
  return std::max(costs_.PrefillOfAll().SecondsFor(Tokens(0), Tokens(4096)), 1e-9);
}

// What the copy is expected to save for each request that passes through its position. The extra
// cost of deep tokens counts only in part. In full, it would give up many hits on short prompts for
// very little time.
double BenefitPolicy::SavingPerByte(const Entry& entry, Pool pool) const {
  const Stakes stakes = StakesOf(entry, pool);
  const Tokens each = costs_.facts(entry.space).tokens_per_segment;
  const double for_depth =
      PrefillCurve::Typical(1).SecondsFor(Tokens(0), each * (entry.depth + 1)) /
      static_cast<double>((each * (entry.depth + 1)).count());
  return std::max(stakes.saved(), kLeastShareSaved * stakes.prefill) * resume_rates_[entry.place] /
         (std::sqrt(for_depth) * Unit() * static_cast<double>(entry.size().count()));
}

float BenefitPolicy::Score(const Entry& entry, Pool pool) const {
  const ReuseModel::Forecast* forecast = history_.ForecastOf(entry.cohort);
  return forecast == nullptr ? 0 : Rounded(forecast->density() * SavingPerByte(entry, pool));
}

Terms BenefitPolicy::TermsOf(const Entry& entry, Pool pool) const {
  const Stakes stakes = StakesOf(entry, pool);
  const ReuseModel::Forecast* forecast = history_.ForecastOf(entry.cohort);
  return {
      .reuse_probability = forecast == nullptr ? 0 : forecast->At(forecast->density()).probability,
      .prefill_seconds = stakes.prefill,
      .restore_seconds = stakes.with,
      .score = Score(entry, pool) * Unit() * kPerGiBThousand};
}

Judgement BenefitPolicy::WhyVictim(Pool pool, SegmentId segment) {
  return {true, Reason::kLowestScore, TermsOf(entries_[Index(segment)], pool)};
}

Judgement BenefitPolicy::Outranks(const Entry& entry, const Entry& victim, Pool pool) const {
  Terms terms = TermsOf(entry, pool);
  terms.threshold = Score(victim, pool) * Unit() * kPerGiBThousand;
  const bool yes = terms.score >= terms.threshold;
  return {yes, yes ? Reason::kOutranksVictim : Reason::kOutranked, terms};
}

// What a write must gain, for the SSD's wear. A fixed price would refuse every write, and lose
// every hit, in traffic where each prompt has only a small chance of returning. So the price is
// lower if the segments that bring most of the hits promise less than 1.5 times the price. It is
// also lower until the model has seen enough reuses to know what they promise.
double BenefitPolicy::PriceOfWrite(double saving, bool ssd_is_free) const {
  const double wear = kWritePrice * (usual_weight_ == 0 ? saving : usual_saving_ / usual_weight_);
  if (ssd_is_free || promises_ == 0) return wear * budget_.Scarcity();
  const double afforded = std::min(squared_promises_ / promises_ / (1.5 * wear), 1.0) *
                          std::min(history_.reuses() / kReusesToLearn, 1.0);
  return wear * (budget_.Scarcity() + std::max(afforded * afforded, kLeastShareOfPrice));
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
  if (const auto victim =
          ssd_is_free ? std::nullopt : Lowest(Pool::kSsd, TenantOf(entry), std::nullopt))
    ssd_rent_ += (victim->score - ssd_rent_) * kRentSmoothing;
  const double rent = ssd_is_free ? 0 : ssd_rent_;
  const double saving = SavingPerByte(entry, Pool::kSsd);
  const ReuseModel::Forecast* forecast = history_.ForecastOf(entry.cohort);
  const ReuseModel::Outlook outlook =
      forecast == nullptr ? ReuseModel::Outlook() : forecast->At(rent / saving);
  const double promise = outlook.probability * saving;
  if (occasion == Occasion::kLeaving && history_.requests() >= kRequestsToLearn) {
    promises_ = promises_ * kKeptPerSegment + promise;
    squared_promises_ = squared_promises_ * kKeptPerSegment + promise * promise;
  }
  const double gain = promise - outlook.stay * rent;
  const double price = PriceOfWrite(saving, ssd_is_free);
  terms.reuse_probability = outlook.probability;
  terms.score = gain * Unit() * kPerGiB;
  terms.threshold = price * Unit() * kPerGiB;
  if (gain < price || (gain <= 0 && !ssd_is_free)) {
    const bool for_budget = budget_.Scarcity() > 0 && gain > 0;
    return {false, for_budget ? Reason::kWriteBudget : Reason::kNotWorthAWrite, terms};
  }
  if (ssd_is_free) return {true, Reason::kFreeSpace, terms};
  if (occasion == Occasion::kLeaving || history_.requests() < kRequestsToLearn)
    return {true, Reason::kLikelyToReturn, terms};
  const bool is_shared = history_.TraitsOf(entry.cohort)->role == Role::kShared;
  return {is_shared, is_shared ? Reason::kSecondHit : Reason::kProbation, terms};
}

Judgement BenefitPolicy::AdmitToSsd(SegmentId segment, Occasion occasion, bool ssd_is_free) {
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

Route BenefitPolicy::ChooseRoute(const Prompt& prompt, EngineState engine,
                                 std::span<const RouteOption> options, Time now) {
  // Such a namespace holds a part of a hit that was judged elsewhere, and cannot be priced alone.
  if (!costs_.facts(prompt.space).has_full_attention) return {options.back().length, {true}};
  const auto first = history_.Find(prompt.space, prompt.keys[0]);
  Route route = CheapestRoute(costs_, now, prompt.space, first ? first->depth : 0, engine, options);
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
