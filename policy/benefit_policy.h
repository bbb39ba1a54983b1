#pragma once

#include <deque>
#include <vector>

#include "policy/history.h"
#include "policy/policy.h"
#include "policy/ranking.h"
#include "policy/resume_rates.h"
#include "policy/write_budget.h"

namespace kvtier {

// Keeps the segments that save the most time per byte. A segment's score in a tier is its expected
// hits per request, times the seconds that one hit saves, over its size.
// docs/operating/policy.md has the method.
class BenefitPolicy final : public Policy {
 public:
  BenefitPolicy(const PolicyConfig& config, size_t most_remembered, const Costs& costs);

  void AdvanceTo(Time now) override;
  void Requested(const Prompt& prompt) override;
  void Offered(const Prompt& prompt) override { history_.Offered(prompt); }
  void Told(SpaceId space, std::string_view last_key, Hint hint, Tokens answer) override {
    history_.Told(space, last_key, hint, answer);
  }

  void Add(const SegmentFacts& segment) override;
  void Recover(const SegmentFacts& segment, std::string_view parent_key, Usage usage,
               UnixTime now) override;
  void Use(std::span<const SegmentFacts> chain) override;
  void Pass(std::span<const SegmentFacts> unused) override;
  void Enter(Pool pool, SegmentId segment, std::optional<StoreId> copy) override;
  void Leave(Pool pool, SegmentId segment) override;
  std::optional<SegmentId> Victim(Pool pool, TenantId tenant,
                                  std::optional<StoreId> store) override;
  bool GoesBefore(Pool pool, SegmentId one, SegmentId other) const override;
  std::optional<SegmentId> SpareVictim(TenantId tenant) override;
  Judgement WhyVictim(Pool pool, SegmentId segment) override;

  Judgement AdmitToSsd(SegmentId segment, Occasion occasion, bool ssd_is_free) override;
  bool SpendOnWrite(Bytes size) override;
  Judgement AdmitToRam(const SegmentFacts& offered, SegmentId victim,
                       std::optional<bool> ssd_is_free) override;
  Judgement PromoteToGpu(SegmentId segment, SegmentId victim) override;

  Route ChooseRoute(const Prompt& prompt, EngineState engine, std::span<const RouteOption> options,
                    Time now) override;
  bool DoubtsSsd() const override { return avoids_ssd_ || costs_.speeds[Tier::kSsd].is_guess(); }

  bool RecyclesRestores() const override { return true; }
  uint64_t ReuseOf(const SegmentFacts& segment) const override {
    return history_.ReuseOf(segment.space, segment.key);
  }
  std::string Learned() const override { return resume_rates_.Encoded() + history_.Learned(); }
  void Relearn(std::string_view learned) override;
  size_t remembered() const override { return history_.size(); }

 private:
  static constexpr Bytes kSizeUnit = KiB(4);  // Of which every allocation is a multiple.

  struct Entry {
    Bytes size() const { return kSizeUnit * size_units; }

    CohortId cohort : 39 = 0;
    uint64_t depth : 17 = 0;
    uint64_t halvings_to_fork : 3 = 0;
    bool stands_for_prefix : 1 = false;
    Place place : 2 = Place::kEnd;  // Always kEnd for full attention, which every hit needs.
    uint32_t size_units : 24 = 0;
    StoreId store : 8 = 0;
    SpaceId space{};
    uint8_t pools : kPoolCount = 0;
    bool spare_in_ram : 1 = false;
  };

  // The seconds that a request spends on a segment: to prefill it, to restore it from the tier
  // being scored (`with`), and to get it in the next best way if that tier drops it (`without`).
  struct Stakes {
    double saved() const { return std::max(without - with, 0.0); }

    double prefill;
    double with;
    double without;
  };

  Entry EntryFor(const SegmentFacts& segment) const;
  // Follows the segment's position to its latest cohort. `saved` is as for ResumeRates::Observe.
  void Renew(const SegmentFacts& segment, double saved);
  void AddRanking(Pool pool);
  Ranking& RankingOf(const Entry& entry, Pool pool);
  TenantId TenantOf(const Entry& entry) const { return costs_.facts(entry.space).tenant; }
  Ranking::Member MemberOf(const Entry& entry, SegmentId segment) const;

  std::optional<Ranking::Scored> Lowest(Pool pool, TenantId tenant, std::optional<StoreId> store);

  Stakes StakesOf(const Entry& entry, Pool pool) const;
  double Unit() const;
  double SavingPerByte(const Entry& entry, Pool pool) const;
  float Score(const Entry& entry, Pool pool) const;
  Terms TermsOf(const Entry& entry, Pool pool) const;
  Judgement Outranks(const Entry& entry, const Entry& victim, Pool pool) const;
  double PriceOfWrite(double saving, bool ssd_is_free) const;
  Judgement JudgeWrite(const Entry& entry, Occasion occasion, bool ssd_is_free);
  void ExpireScores();
  void NoteSsdQueue(Work wanted, Time now);

  const Costs& costs_;
  History history_;
  WriteBudget budget_;
  std::deque<Entry> entries_;
  // One ranking for each Pool. Then one for the spare copies in Pool::kRam, which are those that
  // the SSD holds too. Then one for each store, in place of that for Pool::kSsd.
  std::deque<Ranking> pools_;
  std::optional<Time> now_;
  Time scores_expire_;
  ResumeRates resume_rates_;
  // What the segments that have left RAM lately were expected to save if written: the sum, and that
  // of the squares.
  double promises_ = 0;
  double squared_promises_ = 0;
  double ssd_rent_ = 0;      // The smoothed score of the SSD's victims: the price of space.
  double usual_saving_ = 0;  // What SSD hits on recently added segments would save.
  double usual_weight_ = 0;  // The bytes of those segments.
  // The estimated time of recent restores from the SSD, with and without their wait in its queue.
  double ssd_seconds_queued_ = 0;
  double ssd_seconds_alone_ = 0;
  bool avoids_ssd_ = false;
};

}  // namespace kvtier
