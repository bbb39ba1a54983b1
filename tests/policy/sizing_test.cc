#include <list>
#include <numeric>

#include "policy/sizing/advice.h"
#include "tests/support/checks.h"

namespace kvtier {
namespace {

using namespace std::chrono_literals;
using Catch::Contains;

constexpr PositionSize kMebibyte{Tokens(16), MiB(1)};

std::vector<uint64_t> KeysFrom(uint64_t first, size_t count) {
  std::vector<uint64_t> keys(count);
  std::iota(keys.begin(), keys.end(), first);
  return keys;
}

TEST_CASE("the sample's curve follows an exact LRU with a popular prefix and unequal segments") {
  struct Document {
    std::vector<uint64_t> keys;
    PositionSize size;
  };
  constexpr size_t kShared = 20;
  std::mt19937 random(1);
  std::vector<Document> documents;
  for (uint64_t name = 1; name <= 2000; ++name) {
    Document& document = documents.emplace_back(Document{
        KeysFrom(name << 16, kShared + 1 + random() % 80), {Tokens(16), MiB(1 + name % 2 * 7)}});
    std::iota(document.keys.begin(), document.keys.begin() + kShared, name % 2 * kShared);
  }
  ReuseSample sample;
  HitCurve sampled;
  HitCurve exact;
  std::list<const Document*> recent;
  double tokens = 0;
  for (int request = 0; request < 6000; ++request) {
    const Document& document = documents[random() % (1 + random() % documents.size())];
    tokens += 16.0 * static_cast<double>(document.keys.size());
    for (const auto& reuse : sample.Use(document.keys, document.keys.size(), document.size))
      sampled.Add(reuse.depth, reuse.tokens);
    Bytes depth = MiB(1 + 8) * kShared;
    exact.Add(depth, 16 * kShared);
    for (auto newer = recent.begin(); newer != recent.end(); ++newer) {
      const size_t own = (*newer)->keys.size() - kShared;
      depth += (*newer)->size.bytes * own;
      if (*newer != &document) continue;
      exact.Add(depth, 16.0 * static_cast<double>(own));
      recent.erase(newer);
      break;
    }
    recent.push_front(&document);
  }
  CHECK(exact.HitsAt(GiB(256)) > 2 * exact.HitsAt(GiB(4)));
  for (Bytes size = GiB(4); size <= GiB(512); size = size * 2)
    CHECK(sampled.HitsAt(size) / tokens == Approx(exact.HitsAt(size) / tokens).margin(0.015));
}

TEST_CASE("the sample stays small however many keys pass") {
  ReuseSample sample;
  size_t most = 0;
  for (uint64_t prompt = 0; prompt < 6000; ++prompt) {
    sample.Use(KeysFrom(prompt * 32, 32), 32, {Tokens(16), GiB(16)});
    most = std::max(most, sample.marks());
  }
  CHECK(most < 12'000);
  CHECK(sample.depth() >= ReuseSample::kDeepest);
  CHECK(sample.depth() < ReuseSample::kDeepest + GiB(16) * 5000);
}

// Loops over prompts of one position, in a cache that holds `sizes` and hits as `hits` says.
struct Loop {
  void Run(uint64_t prompts, uint64_t requests, bool hits, RealAnswer answer = {}) {
    if (hits) answer.hit = {.length = 1, .tiers = {{Tier::kSsd, 1}}};
    for (; requests > 0; --requests) {
      const std::string key = std::to_string(next++ % prompts);
      const SampledPrompt prompt(space, {key, key.size()}, kMebibyte);
      estimator.Requested(prompt, answer, sizes, now);
      if (publishes) estimator.Published(prompt);
    }
  }
  Sizing Estimate() { return estimator.Estimate(sizes, now); }
  double RateAt(size_t index) { return Estimate().estimates.at(index).hit_rate; }
  std::string Advice() { return AdviceFor(Estimate()); }

  SizeEstimator estimator{PolicyKind::kLru, /*forgets=*/true};
  TierSizes sizes{MiB(32), MiB(64)};
  Time now;
  uint64_t space = 0;
  uint64_t next = 0;
  bool publishes = true;
};

TEST_CASE_METHOD(Loop, "there is no estimate and no advice from too few requests") {
  Run(100, Sizing::kLeastRequests - 1, false);
  CHECK(Estimate().estimates.empty());
  CHECK_THAT(Advice(), Contains("needs 200") && Contains("199"));
}

TEST_CASE_METHOD(Loop, "a loop hits from the size that holds it and tails count as requested") {
  Run(100, 1000, false, {.tail = Tokens(16)});
  CHECK(RateAt(0) == 0);
  CHECK(RateAt(1) == 0);
  CHECK(RateAt(2) == Approx(0.45));
  CHECK(Estimate().estimates[2].ram_hit_rate == 0);
  CHECK(Estimate().estimates[3].ram_hit_rate == Approx(0.45));
  CHECK(Estimate().enough == MiB(112));
  CHECK_THAT(Advice(), Contains("twice the RAM and SSD") && Contains("0% to about 45%"));
}

TEST_CASE_METHOD(Loop, "no size hits what is not published or is in another namespace") {
  publishes = GENERATE(false, true);
  for (int round = 0; round < 5; ++round, space += publishes ? 1 : 0) Run(100, 100, false);
  CHECK(RateAt(3) == 0);
  CHECK_THAT(Advice(), Contains(publishes ? "would not help" : "has not filled"));
}

TEST_CASE_METHOD(Loop, "what the engine had already counts for nothing") {
  Run(100, 1000, false, {.have = 1, .tail = Tokens(4), .hit = {.length = 1}});
  CHECK(RateAt(3) == 0);
}

TEST_CASE_METHOD(Loop, "hits on what an earlier daemon stored count at every size") {
  Run(1000, 1000, true);
  CHECK(RateAt(1) == 1);
  CHECK(RateAt(3) == 1);
}

TEST_CASE_METHOD(Loop, "a new SSD budget starts the counts again but keeps the sample") {
  Run(100, 1000, false);
  sizes.ssd = MiB(128);
  CHECK(Estimate().estimates.empty());
  Run(100, 200, true);
  CHECK(RateAt(0) == 0);
  CHECK(RateAt(1) == 1);
}

TEST_CASE_METHOD(Loop, "old traffic ages out") {
  Run(100, 1000, false, {.miss = MissReason::kOtherNamespace});
  now += 48h;
  CHECK(Estimate().requests == 250);
  now += 24h * 7;
  CHECK(Estimate().estimates.empty());
  Run(10, 1000, true);
  CHECK(RateAt(1) > 0.99);
  CHECK_THAT(Advice(), Contains("Half the RAM and SSD would do"));
}

TEST_CASE_METHOD(Loop, "a fault that no size would cure comes before advice on the size") {
  const auto [answer, words] = GENERATE(table<RealAnswer, std::string>({
      {{.miss = MissReason::kOtherNamespace}, "20% of recent requests missed a prefix that anoth"},
      {{.miss = MissReason::kIncomplete}, "every rank"},
      {{.miss = MissReason::kUnavailable}, "out of service"},
      {{.published = {1000, 300}}, "30% of recently published"},
  }));
  Run(100, 800, false);
  Run(100, 200, false, answer);
  CHECK_THAT(Advice(), Contains(words));
}

TEST_CASE_METHOD(Loop,
                 "a working set that has not come round yet is no reason against more space") {
  Run(240, 240, false);
  CHECK_THAT(Advice(), Contains("too early"));
}

TEST_CASE_METHOD(Loop, "prompts that are too short to look up do not hide a drift") {
  Run(100, 20, false, {.miss = MissReason::kOtherNamespace});
  for (int i = 0; i < 400; ++i)
    estimator.Requested({0, KeyChain(), {}}, {.tail = Tokens(1)}, sizes, now);
  CHECK_THAT(Advice(), Contains("another namespace"));
}

TEST_CASE("advice tells a right size from one that is far too small or not yet full") {
  const auto [prompts, hits, words] = GENERATE(table<uint64_t, bool, std::string>({
      {50, true, "not filled"},
      {50, false, "0% although this much space allows about 95%"},
      {400, false, "Only far more space"},
      {64, true, "The size is right"},
  }));
  Loop loop;
  loop.Run(prompts, prompts, false);
  loop.Run(prompts, 1000, hits);
  CHECK_THAT(loop.Advice(), Contains(words));
}

}  // namespace
}  // namespace kvtier
