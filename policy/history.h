#pragma once

#include <deque>
#include <optional>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "policy/costs.h"
#include "policy/reuse_model.h"

namespace kvtier {

// Remembers when each position of a prompt was last requested, even if it is not stored. It gives
// the position a ReuseClass, and trains the ReuseModel on which positions are requested again.
//
// The positions of one request that share a class form a cohort. Ages are kept per cohort, so the
// passing of time costs no work per key. The oldest cohorts are forgotten first.
class History {
 public:
  // A later cohort has a higher id.
  using CohortId = uint64_t;

  struct Position {
    CohortId cohort : 40 = 0;
    uint64_t uses : 10 = 0;     // Requests that included this position.
    uint64_t turn : 10 = 0;     // Earlier requests in the same conversation.
    uint64_t children : 2 = 0;  // Different positions that have followed it, up to three.
    uint64_t offered : 1 = 0;   // Whether a publish has included it.
    uint32_t depth = 0;         // Positions before it in the prompt.
  } __attribute__((packed));

  // A cohort that a new request branched away from, as when a user edits a message. The positions
  // after the branch move from the class `was` to a class for such leftovers.
  struct Abandoned {
    CohortId cohort;
    ReuseClass was;
  };

  History(const Costs& costs, size_t most_keys) : costs_(costs), most_keys_(most_keys) {}

  void Pass(double seconds) { now_ += seconds; }
  std::optional<Abandoned> Requested(const Prompt& prompt);
  // Notes a publish, which never counts as a reuse. New keys take the class of the request that
  // they continue, or else the class of a new request.
  void Offered(const Prompt& prompt);
  // Notes a key found on the SSD at start-up as just requested. Such keys have their own class.
  // `reuse` is what ReuseOf gave before the restart.
  void Recovered(SpaceId space, std::string_view key, std::string_view parent_key, uint32_t reuse);
  // The position's uses, turn and children in one number; zero if it is unknown.
  uint32_t ReuseOf(SpaceId space, std::string_view key) const;
  std::string Learned() const { return model_.Evidence(now_); }
  void Relearn(std::string_view learned) { model_.AdoptEvidence(learned, now_); }

  std::optional<Position> Find(SpaceId space, std::string_view key) const;
  // A forgotten cohort has no class, and counts as older than any other.
  std::optional<ReuseClass> ClassOf(CohortId cohort) const;
  double IdleSeconds(CohortId cohort) const;

  const ReuseModel& model() const { return model_; }
  size_t size() const { return keys_.size(); }

 private:
  struct Cohort {
    double since = 0;
    float weight = 0;  // Of each member.
    uint32_t members = 0;
    ReuseClass kind{};
    uint8_t age = 0;
  };

  uint64_t FingerprintOf(SpaceId space, std::string_view key) const;
  CohortId end() const { return first_ + cohorts_.size(); }
  Cohort& At(CohortId id) { return cohorts_[id - first_]; }
  // Finds or creates the entry of each key. A new or forgotten key's entry has `uses` of zero.
  std::vector<Position*> Enter(const Prompt& prompt);
  void Join(Position& position, ReuseClass kind, float weight, CohortId first_open);
  static ReuseModel::Waiting WaitingOf(const Cohort& cohort, uint32_t members);
  void Age();
  void ForgetOldest();
  void MakeRoom(size_t keys);

  const Costs& costs_;
  const size_t most_keys_;
  double now_ = 0;
  ReuseModel model_;
  absl::flat_hash_map<uint64_t, Position> keys_;  // Some may be of forgotten cohorts.
  size_t members_ = 0;
  std::deque<Cohort> cohorts_;
  CohortId first_ = 1;
  // For each age, the first cohort that has not outgrown it.
  std::array<CohortId, ReuseModel::kAges> youngest_end_{};
  size_t requests_since_fit_ = 0;
  double last_fit_ = 0;
};

}  // namespace kvtier
