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

  std::optional<History::Abandoned> Request(const std::vector<uint32_t>& ids) {
    std::string keys;
    for (const uint32_t id : ids) keys += KeyOf(id);
    return history.Requested({space, {keys, sizeof(uint32_t)}});
  }
  History::Position At(uint32_t id) const { return history.Find(space, KeyOf(id)).value(); }
  double Chance(uint32_t id) const {
    return history.model().OutlookAt(*history.ClassOf(At(id).cohort), 0, 1e-3).probability;
  }

  Costs costs{{}};
  SpaceId space = costs.OpenSpace({"model", Tokens(512)});
  History history{costs, 50000};
};

TEST_CASE_METHOD(HistoryRig, "a shared position is credited with every request through it") {
  for (uint32_t id = 10; id < 15; ++id) Request({1, 2, id});
  CHECK(At(1).uses == 5);
  CHECK(At(2).uses == 5);
  CHECK(At(14).uses == 1);
  CHECK(At(14).depth == 2);
  Request({1, 2, 14});  // Another rank, asking for the same prompt.
  CHECK(At(14).uses == 1);
  CHECK_FALSE(Request({14, 20}));
  CHECK(At(20).depth == 3);
}

TEST_CASE_METHOD(HistoryRig,
                 "turns count within a conversation and start anew after a common prefix") {
  for (uint32_t id = 10; id < 30; ++id) Request({1, id});
  CHECK(At(29).turn == 0);
  CHECK_FALSE(Request({1, 29, 40}));
  CHECK_FALSE(Request({1, 29, 40, 41, 42}));
  CHECK(At(42).turn == 2);

  const History::Position left = At(42);
  const auto edited = Request({1, 29, 40, 50});
  REQUIRE(edited);
  CHECK(edited->cohort == left.cohort);
  CHECK(history.ClassOf(left.cohort) != edited->was);
  CHECK(At(50).turn == 3);
}

TEST_CASE_METHOD(HistoryRig, "a class's chance of reuse is learned and follows a change") {
  uint32_t next = 0;
  const auto run = [&](int requests, uint32_t returning_of_ten) {
    for (int i = 0; i < requests; ++i, ++next) {
      history.Pass(1);
      Request({next});
      if (next >= 20 && next % 10 < returning_of_ten) Request({next - 20});
    }
    return Chance(next - 1);
  };
  CHECK(run(3000, 8) == Approx(0.8).margin(0.05));
  CHECK(run(60000, 1) == Approx(0.1).margin(0.05));
}

TEST_CASE_METHOD(HistoryRig, "what has been learned carries over to another process") {
  for (uint32_t next = 0; next < 3000; ++next) {
    history.Pass(1);
    Request({next});
    if (next >= 20 && next % 10 < 8) Request({next - 20});
  }
  HistoryRig restarted;
  restarted.Request({0});
  restarted.history.Relearn("something else");
  CHECK(restarted.Chance(0) < 0.5);
  restarted.history.Relearn(history.Learned());
  CHECK(restarted.Chance(0) == Approx(Chance(2999)).margin(0.02));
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
  history.Pass(7 * 24 * 3600);
  Request({1});
  CHECK(history.size() == 1);
}

TEST_CASE("the ranking finds the lowest score that a scan of all members finds") {
  const unsigned seed = GENERATE(1U, 2U, 3U);
  std::mt19937 random(seed);
  std::map<SegmentId, std::pair<Ranking::QueueId, uint64_t>> members;
  double now = 0;
  // Rises to a peak and falls, differently in each queue.
  const auto score = [&](SegmentId id) {
    const auto [queue, order] = members.at(id);
    return static_cast<double>(queue % 7) -
           std::abs(now - static_cast<double>(order + queue * 9)) / 40;
  };
  Ranking ranking(score);
  for (uint64_t step = 0; step < 3000; ++step) {
    const auto id = static_cast<SegmentId>(random() % 300);
    if (members.contains(id)) {
      ranking.Erase(members[id].first, {members[id].second, id});
      members.erase(id);
    } else {
      members[id] = {random() % 40, step};
      ranking.Insert(members[id].first, {step, id});
    }
    if (random() % 5 != 0 || members.empty()) continue;
    now = static_cast<double>(step);
    ranking.Expire();
    double lowest = INFINITY;
    for (const auto& [member, place] : members) lowest = std::min(lowest, score(member));
    REQUIRE(score(ranking.Lowest().value()) == lowest);
  }
}

}  // namespace
}  // namespace kvtier
