#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "absl/container/btree_map.h"
#include "policy/costs.h"
#include "policy/position_table.h"
#include "policy/reuse_model.h"

namespace kvtier {

// Remembers when each position of a prompt was last requested, even if it is not stored. It works
// out the position's Traits, and trains the ReuseModel on which positions are requested again.
//
// Its clock counts requests. The positions of one request that have the same traits form a cohort,
// and only cohorts have an age, so a request costs no work for the keys of other prompts. The
// oldest cohorts are forgotten first.
class History {
 public:
  // `on_change` is told of each cohort whose forecast has changed with its age or its traits.
  History(const Costs& costs, size_t most_keys, std::function<void(CohortId)> on_change);

  void Requested(const Prompt& prompt);
  // Notes a publish, which never counts as a reuse. New keys join the request that they continue,
  // or else count as a request of their own.
  void Offered(const Prompt& prompt);
  // Adds what a worker reports to the traits of the latest request that included `last_key`.
  void Told(SpaceId space, std::string_view last_key, Hint hint, Tokens answer);

  // The position's traits and the time of its last request, in one number; zero if it is unknown.
  uint64_t ReuseOf(SpaceId space, std::string_view key) const;
  // Notes a key that a store's index lists. `reuse` is what ReuseOf gave before the restart. If
  // that is zero or from another clock, each second of `idle` counts as one request.
  void Recovered(SpaceId space, std::string_view key, std::string_view parent_key, uint64_t reuse,
                 Duration idle);
  // The model and the clock. Of several stores' states, Relearn keeps the most experienced. It
  // moves the clock only before the first request, and returns whether it took the state.
  std::string Learned() const;
  bool Relearn(std::string_view learned);

  std::optional<Position> Find(SpaceId space, std::string_view key) const;
  // Null for a forgotten cohort. The pointer lasts until the next call of any kind.
  const Traits* TraitsOf(CohortId cohort) const;
  const ReuseModel::Forecast* ForecastOf(CohortId cohort) const;

  uint64_t requests() const { return now_ - kOrigin; }
  double reuses() const { return model_.reuses(); }
  size_t size() const { return positions_.size(); }

 private:
  // Where the clock starts, which leaves room for earlier requests to be recovered.
  static constexpr uint64_t kOrigin = 1 << 23;

  struct Cohort {
    Traits traits;
    uint32_t waiting = 0;  // Its positions that have not been requested again.
    uint32_t joined = 0;   // All that it has had.
    uint32_t reused = 0;   // Those that came back at its present age.
  };
  using Cohorts = absl::btree_map<CohortId, Cohort>;

  // A prompt's hashes, and the positions of those at its beginning that are remembered.
  struct Chain {
    SpaceId space;
    std::vector<uint64_t> hashes;
    std::vector<Position> known;
  };

  struct Memo {
    CohortId cohort = 0;
    uint64_t version = 0;
    ReuseModel::Forecast forecast;
  };

  uint64_t HashOf(SpaceId space, std::string_view key) const;
  std::optional<Position> Find(uint64_t hash) const;
  Chain ChainOf(const Prompt& prompt) const;
  uint64_t IdleOf(CohortId cohort) const;
  std::optional<uint64_t> IdleSince(uint64_t stored);

  Traits TraitsOfRequest(const Chain& chain) const;
  Traits NextTurn(CohortId earlier, Traits traits) const;
  CohortId RenewKnown(Chain& chain, const Traits& request);
  void Store(const Chain& chain, CohortId of_new, bool offered);
  void Join(CohortId cohort, uint32_t positions);
  CohortId Open(uint64_t time, const Traits& traits);

  void Teach(Cohort& cohort, size_t age, uint32_t not_reused);
  void ChangeOwnTraits(CohortId of_request, const auto& change);
  void Tick();
  void ForgetOldest();
  void MakeRoom(size_t keys);

  const Costs& costs_;
  const size_t most_keys_;
  const std::function<void(CohortId)> on_change_;
  ReuseModel model_;
  PositionTable positions_;  // Those of cohorts before `first_` are forgotten, and await a sweep.
  Cohorts cohorts_;
  CohortId first_ = 1;
  size_t waiting_ = 0;  // Over all cohorts.
  uint64_t now_ = kOrigin;
  bool clock_is_set_ = false;
  bool has_served_ = false;
  // Evictions ask about the same few cohorts again and again.
  mutable std::array<Memo, 8> memos_;
  uint64_t version_ = 1;
};

}  // namespace kvtier
