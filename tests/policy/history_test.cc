#include "policy/history.h"

#include <map>
#include <random>

#include "policy/ranking.h"
#include "tests/support/checks.h"

namespace kvtier {
namespace {

// A chain is a list of numbers, each of which is its position's key.
struct HistoryRig {
  static std::string KeyOf(uint32_t id) { return {reinterpret_cast<const char*>(&id), sizeof id}; }

  void Request(const std::vector<uint32_t>& ids) {
    std::string keys;
    for (const uint32_t id : ids) keys += KeyOf(id);
    history.Requested({space, {keys, sizeof(uint32_t)}});
    if (publishes) history.Offered({space, {keys, sizeof(uint32_t)}});
  }
  void Tell(uint32_t id, Hint hint, Tokens answer = {}) {
    history.Told(space, KeyOf(id), hint, answer);
  }
  Position At(uint32_t id) const { return history.Find(space, KeyOf(id)).value(); }
  Traits TraitsAt(uint32_t id) const { return *history.TraitsOf(At(id).cohort); }
  double Chance(uint32_t id) const {
    return history.ForecastOf(At(id).cohort)->At(1e-3).probability;
  }

  // Each prompt is asked for once more, 20 prompts later, if `returns` says so.
  void Run(
      int prompts, const std::function<bool(uint32_t)>& returns,
      const std::function<void(uint32_t)>& after = [](uint32_t) {}) {
    for (int i = 0; i < prompts; ++i, ++next) {
      if (next >= 20 && returns(next - 20)) Request({next - 20});
      Request({next});
      after(next);
    }
  }

  Costs costs{{}};
  SpaceId space = costs.OpenSpace({"model", Tokens(512)});
  History history{costs, 50000, [](CohortId) {}};
  bool publishes = true;
  uint32_t next = 0;
};

TEST_CASE_METHOD(HistoryRig, "a shared position is credited with every request through it") {
  for (uint32_t id = 10; id < 15; ++id) Request({1, 2, id});
  CHECK(TraitsAt(1).role == Role::kShared);
  CHECK(TraitsAt(2).turn == 4);
  CHECK(TraitsAt(14).role == Role::kNew);
  CHECK(At(14).depth == 2);
  Request({14, 20});
  CHECK(At(20).depth == 3);
  CHECK(TraitsAt(2).role == Role::kShared);
}

TEST_CASE_METHOD(HistoryRig, "ranks that ask for one new prompt count as one request") {
  publishes = false;
  for (int rank = 0; rank < 8; ++rank) Request({1, 2});
  CHECK(history.requests() == 1);
  CHECK(TraitsAt(2).turn == 0);
}

TEST_CASE_METHOD(HistoryRig,
                 "turns count within a conversation and start anew after a common prefix") {
  for (uint32_t id = 10; id < 30; ++id) Request({1, id});
  CHECK(TraitsAt(29).turn == 0);
  Request({1, 29, 40});
  Request({1, 29, 40, 41, 42});
  CHECK(TraitsAt(42).turn == 2);
  CHECK(TraitsAt(29).role == Role::kOwn);

  Request({1, 29, 40, 50});
  CHECK(TraitsAt(42).role == Role::kLeftBehind);
  CHECK(TraitsAt(40).role == Role::kOwn);
  CHECK(TraitsAt(50).turn == 3);
}

TEST_CASE_METHOD(HistoryRig, "the chance of reuse is learned and follows a change") {
  Run(3000, [](uint32_t id) { return id % 10 < 8; });
  CHECK(Chance(next - 1) == Approx(0.8).margin(0.05));
  Run(6000, [](uint32_t id) { return id % 10 < 1; });
  CHECK(Chance(next - 1) == Approx(0.1).margin(0.05));
}

TEST_CASE_METHOD(HistoryRig, "a hint is trusted at first and then as far as it holds") {
  const auto [ended_of_ten, soon_of_ten] =
      GENERATE(table<uint32_t, uint32_t>({{0, 9}, {5, 5}, {9, 0}}));
  const auto tell = [&](uint32_t id) { Tell(id, id % 2 == 0 ? Hint::kEnded : Hint::kReturnsSoon); };
  const auto returns = [ended = ended_of_ten, soon = soon_of_ten](uint32_t id) {
    return id / 2 % 10 < (id % 2 == 0 ? ended : soon);
  };
  Run(2, returns, tell);
  CHECK(Chance(0) < Chance(1) / 2);
  Run(2000, returns, tell);
  CHECK(Chance(next - 2) == Approx(ended_of_ten / 10.0).margin(0.1));
  CHECK(Chance(next - 1) == Approx(soon_of_ten / 10.0).margin(0.1));
}

TEST_CASE_METHOD(HistoryRig,
                 "the length of an answer predicts where the traffic shows that it does") {
  Run(
      2000, [](uint32_t id) { return id % 2 == 1; },
      [&](uint32_t id) { Tell(id, Hint::kNone, Tokens(id % 2 == 1 ? 20 : 900)); });
  CHECK(Chance(next - 1) > 0.8);
  CHECK(Chance(next - 2) < 0.2);
}

TEST_CASE_METHOD(HistoryRig, "a hint does not touch what other conversations share") {
  for (uint32_t id = 10; id < 15; ++id) Request({1, id});
  Tell(14, Hint::kEnded);
  Tell(99, Hint::kEnded);
  CHECK(TraitsAt(14).hint == Hint::kEnded);
  CHECK(TraitsAt(13).hint == Hint::kNone);
  CHECK(TraitsAt(1).hint == Hint::kNone);
  // A prompt that ends within the shared part says nothing of the last conversation that used it.
  Request({1, 15});
  Tell(1, Hint::kEnded);
  CHECK(TraitsAt(15).hint == Hint::kNone);
}

TEST_CASE_METHOD(HistoryRig, "the model and each position's traits and age outlast a restart") {
  Run(3000, [](uint32_t id) { return id % 10 < 8; });
  const std::string learned = history.Learned();
  CHECK(learned.size() <= KiB(32).count());
  Run(5, [](uint32_t) { return true; });  // These are newer than the saved clock.
  Tell(next - 1, Hint::kReturnsSoon, Tokens(100));

  HistoryRig restarted;
  restarted.history.Relearn("something else");
  restarted.history.Relearn(learned);
  const std::vector<uint32_t> ids = {next - 3, 7, next - 1, next - 25, 2000};
  for (const uint32_t id : ids)
    restarted.history.Recovered(restarted.space, KeyOf(id), "", history.ReuseOf(space, KeyOf(id)),
                                {});
  CHECK(restarted.history.requests() == history.requests());
  for (const uint32_t id : ids) {
    CHECK(restarted.TraitsAt(id) == TraitsAt(id));
    CHECK(restarted.Chance(id) == Approx(Chance(id)).margin(0.02));
  }
}

TEST_CASE_METHOD(HistoryRig, "a stale store or a late one costs neither the model nor the order") {
  const std::string stale = history.Learned();
  Run(25000, [](uint32_t id) { return id % 10 < 8; });
  const bool is_late = GENERATE(false, true);
  HistoryRig restarted;
  if (is_late) restarted.Request({1 << 30});
  restarted.history.Relearn(stale);
  restarted.history.Relearn(history.Learned());
  restarted.history.Relearn(stale);
  CHECK(restarted.history.reuses() == Approx(history.reuses()).margin(1));
  for (const uint32_t id : {next - 1, next - 9000, next - 100}) {
    restarted.history.Recovered(restarted.space, KeyOf(id), "", history.ReuseOf(space, KeyOf(id)),
                                std::chrono::seconds(next - id));
  }
  CHECK(restarted.At(next - 9000).cohort < restarted.At(next - 100).cohort);
  CHECK(restarted.At(next - 100).cohort < restarted.At(next - 1).cohort);
}

TEST_CASE_METHOD(HistoryRig, "rows that another policy wrote keep the order of their last use") {
  for (const uint32_t id : {20, 5, 90})
    history.Recovered(space, KeyOf(id), "", 0, std::chrono::seconds(id));
  CHECK(At(90).cohort < At(20).cohort);
  CHECK(At(20).cohort < At(5).cohort);
}

TEST_CASE_METHOD(HistoryRig, "the history is bounded and forgets the oldest first") {
  std::vector<uint32_t> chain(100);
  size_t largest = 0;
  for (uint32_t first = 0; first < 300000; first += 100) {
    std::iota(chain.begin(), chain.end(), first);
    Request(chain);
    largest = std::max(largest, history.size());
  }
  CHECK(largest <= 50000);
  CHECK(history.Find(space, KeyOf(260000)));
  CHECK_FALSE(history.Find(space, KeyOf(240000)));
}

TEST_CASE("any mix of calls keeps the history bounded and its forecasts finite") {
  std::mt19937_64 random(GENERATE(1U, 2U, 3U));
  Costs costs({});
  const SpaceId space = costs.OpenSpace({"model", Tokens(16)});
  History history(costs, 64, [](CohortId) {});
  for (int step = 0; step < 20000; ++step) {
    std::string keys;  // A walk down a ternary tree, whose start may be left out.
    for (uint32_t node = 0, left = 1 + random() % 8; left > 0; --left)
      keys += HistoryRig::KeyOf(node = node * 3 + 1 + random() % 3);
    const KeySpan chain =
        KeySpan{keys, 4}.From(random() % 4 == 0 ? random() % (keys.size() / 4) : 0);
    const std::string_view last = chain[chain.size() - 1];
    const uint64_t call = step < 30 ? 3 : random() % 4;
    if (call == 0) history.Requested({space, chain});
    if (call == 1) history.Offered({space, chain});
    if (call == 2) history.Told(space, last, Hint::kEnded, Tokens(random() % 100));
    if (call == 3) history.Recovered(space, last, chain[0], random(), {});
    REQUIRE(history.size() <= 64);
    if (const std::optional<Position> position = history.Find(space, last))
      REQUIRE(std::isnormal(history.ForecastOf(position->cohort)->density()));
  }
}

TEST_CASE("the ranking finds each tenant's lowest score, as a scan of all members does") {
  std::mt19937 random(GENERATE(1U, 2U, 3U));
  std::map<SegmentId, Ranking::Member> members;
  std::array<float, 100> scores{};
  const auto tenant_of = [](Ranking::Member member) {
    return static_cast<TenantId>(member.queue % 3);
  };
  Ranking ranking([&](SegmentId id) { return scores[members.at(id).queue]; });
  for (uint32_t step = 0; step < 3000; ++step) {
    const auto id = static_cast<SegmentId>(random() % 300);
    if (members.contains(id)) {
      ranking.Erase(members[id]);
      members.erase(id);
    } else {
      members[id] = {random() % scores.size(), static_cast<uint32_t>(random()), id};
      ranking.Insert(members[id], tenant_of(members[id]));
    }
    const size_t changed = random() % scores.size();
    scores[changed] = static_cast<float>(random() % 20);
    ranking.Invalidate(changed, changed + 1);
    if (random() % 50 != 0 || members.empty()) continue;
    const TenantId tenant = tenant_of(members.begin()->second);
    const auto lowest = std::ranges::min_element(members, {}, [&](const auto& entry) {
      return std::tuple(tenant_of(entry.second) != tenant, scores[entry.second.queue],
                        entry.second);
    });
    REQUIRE(ranking.Lowest(tenant).value().id == lowest->first);
  }
}

}  // namespace
}  // namespace kvtier
