// The core under the benefit policy.
#include <random>

#include "tests/support/checks.h"
#include "tests/support/core_rig.h"

namespace kvtier::daemon {
namespace {

using namespace std::chrono_literals;

CacheConfig Benefit(uint64_t ram, uint64_t ssd) {
  CacheConfig config = CoreRig::Pages(ram, ssd);
  config.policy.kind = PolicyKind::kBenefit;
  return config;
}

uint32_t Serve(CoreRig& rig, const std::string& chain) {
  rig.Wait(1s);
  const uint32_t hit = rig.Restore(chain).valid_length;
  if (hit < chain.size()) rig.Publish(chain, {.from = hit});
  return hit;
}

// Chains that share no key with each other or with "a" and "b". Up to 190.
std::string Stranger(int number, size_t length = 2) {
  return static_cast<char>(number + 'c') + std::string(length - 1, 'x');
}

bool Decided(CoreRig& rig, Action action, Reason reason) {
  return std::ranges::any_of(rig.cache().decisions().entries(), [&](const Decision& decision) {
    return decision.action == action && decision.reason == reason;
  });
}

TEST_CASE("with free space or without experience every segment is written at once") {
  CoreRig rig(Benefit(8, 24));
  for (int i = 0; i < 40; ++i) Serve(rig, Stranger(i));
  CHECK(rig.writes == 80);
  rig.Crash();
  for (int i = 30; i < 40; ++i) CHECK(rig.Probe(Stranger(i)).length == 2);
}

TEST_CASE("with experience and a full SSD a new prefix waits in RAM until a flush") {
  CoreRig rig(Benefit(16, 32));
  for (int i = 0; i < 300; ++i) Serve(rig, Stranger(i / 2));
  Serve(rig, "aa");
  CHECK(Decided(rig, Action::kRefuse, Reason::kProbation));
  CHECK_FALSE(rig.Indexed().contains("aa"));
  rig.StartFlush();
  rig.Settle();
  CHECK(rig.Indexed().contains("aa"));
}

TEST_CASE("a loop over more than the cache holds keeps a part of itself") {
  CoreRig rig(Benefit(256, 0));
  size_t hits = 0;
  for (int round = 0; round < 4; ++round) {
    hits = 0;
    for (int i = 0; i < 160; ++i) hits += Serve(rig, Stranger(i));
  }
  CHECK(hits > 220);
}

TEST_CASE("a new workload moves into a cache full of prompts that are no longer used") {
  const int earlier_rounds = GENERATE(1, 4);
  CoreRig rig(Benefit(160, 0));
  for (int round = 0; round < earlier_rounds; ++round) {
    for (int i = 0; i < 100; ++i) Serve(rig, Stranger(i));
  }
  size_t hits = 0;
  // After a loop, the old prompts must first be overdue.
  for (int round = 0; round < (earlier_rounds == 1 ? 2 : 5); ++round) {
    hits = 0;
    for (int i = 100; i < 150; ++i) hits += Serve(rig, Stranger(i));
  }
  CHECK(hits == 100);
}

TEST_CASE("the windows in the middle of prompts leave before those at their ends") {
  const PolicyKind kind = GENERATE(PolicyKind::kLru, PolicyKind::kBenefit);
  CacheConfig config = Benefit(130, 0);
  config.policy.kind = kind;
  CoreRig rig(config, {Tokens(1), {{}, {HitRule::kTrailingWindow, 2}}});
  // The ten prompts have 200 segments, of which a hit needs 120.
  size_t hits = 0;
  for (int round = 0; round < 2; ++round) {
    for (int i = 0; i < 10; ++i) {
      const std::string chain = Stranger(i, 10);
      const uint32_t hit = rig.Restore(chain).valid_length;
      hits += hit;
      for (const uint32_t group : {0, 1}) {
        if (hit < chain.size()) rig.Publish(chain, {.from = hit, .group = group});
      }
    }
  }
  CHECK(hits == (kind == PolicyKind::kLru ? 0 : 100));
}

// The positions that a recurrent model computes in the 60 requests after a crash. A request adds
// one position to its conversation's latest prompt or, with `branches`, to any earlier one.
size_t PositionsComputed(PolicyKind kind, unsigned seed, bool branches) {
  constexpr uint32_t kDocument = 8;
  CacheConfig config = Benefit(43, 300);
  config.policy = {.kind = kind, .fixed_costs = true};
  CoreRig rig(config, {Tokens(256), {{}, {HitRule::kSnapshot}}});
  rig.state_pages = 6;
  std::minstd_rand random(seed);
  std::vector<std::string> prompts;
  size_t computed = 0;
  for (int request = 0; request < 120; ++request) {
    if (request == 60) rig.Crash();
    const bool is_new = prompts.empty() || random() % 7 == 0;
    std::string prompt = is_new ? Stranger(request, kDocument) : prompts[random() % prompts.size()];
    for (const std::string& other : prompts) {
      if (!branches && other[0] == prompt[0]) prompt = other;
    }
    prompt = prompt.substr(0, 2 * kDocument - 1) + static_cast<char>('0' + request);
    prompts.push_back(prompt);
    const uint32_t hit = rig.Restore(prompt).valid_length;
    computed += request < 60 ? 0 : prompt.size() - hit;
    rig.Publish(prompt, {.from = hit});
    rig.Publish(prompt, {.from = std::max(hit, kDocument - 1), .group = 1});
  }
  return computed;
}

TEST_CASE("the snapshots of earlier turns stay for agents that branch and leave for chats") {
  const bool branches = GENERATE(true, false);
  size_t lru = 0;
  size_t benefit = 0;
  for (unsigned seed = 1; seed <= 12; ++seed) {
    lru += PositionsComputed(PolicyKind::kLru, seed, branches);
    benefit += PositionsComputed(PolicyKind::kBenefit, seed, branches);
  }
  CHECK(benefit < lru);
}

TEST_CASE("an unwanted window does not keep the rest of its prompt out of a full RAM") {
  CoreRig rig(Benefit(32, 0), {Tokens(1), {{}, {HitRule::kTrailingWindow, 2}}});
  for (int i = 0; i < 8; ++i) {
    for (const uint32_t group : {0, 1}) rig.Publish(Stranger(i), {.group = group});
  }
  const std::string chain(8, 'a');
  for (const uint32_t group : {0, 1})
    CHECK(rig.Publish(chain, {.group = group}) == std::vector(8, Outcome::kStored));
  CHECK(rig.Probe(chain).length == 8);
}

TEST_CASE("after a crash the most recently hit prompts stay though they were written first") {
  CoreRig rig(Benefit(4, 32));
  for (int i = 0; i < 16; ++i) Serve(rig, Stranger(i));
  for (int i = 0; i < 4; ++i) Serve(rig, Stranger(i));
  rig.Wait(31s);
  rig.Settle();
  rig.Crash();
  for (int i = 20; i < 26; ++i) Serve(rig, Stranger(i));
  for (int i = 0; i < 4; ++i) CHECK(rig.Probe(Stranger(i)).length == 2);
}

TEST_CASE("of equally popular prefixes the one with more bytes for its tokens leaves") {
  CoreRig rig(Benefit(8, 0));
  rig.pages_of = [](const std::string& key) { return key == "b" ? 4 : 1; };
  for (const char* chain : {"a", "b", "c", "d", "e", "f"}) rig.Publish(chain);
  CHECK(rig.Probe("a").length == 1);
  CHECK(rig.Probe("b").length == 0);

  rig.Publish("g");
  rig.Publish("h");
  rig.Publish("i");
  CHECK(rig.Publish("b") == std::vector{Outcome::kDeclined});
  CHECK(rig.Probe("a").length == 1);
}

TEST_CASE("the GPU tier does not give up a segment for one that is worth less") {
  CacheConfig config = Benefit(64, 0);
  config.gpu = kPageSize * 8;
  config.policy.fixed_costs = true;
  CoreRig rig(config);
  rig.pages_of = [](const std::string& key) { return key == "b" ? 8 : 1; };
  for (const char* chain : {"a", "b"}) {
    rig.Publish(chain);
    rig.Restore(chain, CoreRig::OnGpu(0));
  }
  CHECK(rig.Probe("a", 0, {0}).PositionsIn(Tier::kGpu) == 1);
  CHECK(rig.cache().counters().tiers[Tier::kGpu].tallies[Tally::kRefusedByPolicy] == 1);
}

TEST_CASE(
    "stored prefixes outlast one-time prompts after a restart and a favourite leaves in time") {
  CoreRig rig(Benefit(4, 8));
  for (int i = 6; i < 190; ++i) {
    Serve(rig, Stranger(i));
    for (const char* chain : {"aaaa", "bbbb"}) {
      if (i % 7 == 0) Serve(rig, chain);
    }
  }
  rig.StartFlush();
  rig.Settle();
  rig.Crash();
  for (int i = 0; i < 6; ++i) Serve(rig, Stranger(i));
  CHECK(Serve(rig, "aaaa") == 4);
  CHECK(Serve(rig, "bbbb") == 4);

  for (int i = 0; i < 100; ++i) Serve(rig, "aaaa");
  for (int round = 0; round < 30; ++round) {
    for (int i = 0; i < 6; ++i) Serve(rig, Stranger(i));
  }
  CHECK(rig.Probe("aaaa").length == 0);
}

TEST_CASE("a slow SSD is avoided with the reason and used again once a sample is fast") {
  CoreRig rig(Benefit(4, 64));
  for (const char* chain : {"aaa", "aaa", "bbb", "bbb", "ccc", "ccc"}) Serve(rig, chain);
  rig.Crash();
  const Acquired slow = rig.Acquire("aaa");
  rig.Wait(1s);
  rig.Settle();
  rig.cache().Release(CoreRig::kWorker, slow.lease);

  const size_t reads = rig.reads;
  const Acquired declined = rig.Acquire("bbb");
  CHECK(declined.hit.length == 0);
  CHECK(declined.declined == Decline::kSlowerThanPrefill);
  CHECK(rig.Probe("bbb").length == 3);
  rig.Settle();
  CHECK(rig.reads == reads);

  rig.Wait(5min);
  CHECK(rig.Acquire("bbb").hit.length == 0);
  rig.Settle();
  CHECK(Decided(rig, Action::kSample, Reason::kStaleEstimate));
  CHECK(rig.Restore("ccc").valid_length == 3);
}

TEST_CASE("what a worker computes again after a declined hit returns to RAM") {
  CoreRig rig(Benefit(8, 64));
  for (const char* chain : {"aa", "aa", "bb", "bb"}) Serve(rig, chain);
  rig.Crash();
  rig.Acquire("aa");
  rig.Wait(1s);
  rig.Settle();
  CHECK(rig.Publish("bb") == std::vector(2, Outcome::kDuplicate));
  CHECK(Serve(rig, "bb") == 0);
  CHECK(rig.Probe("bb").PositionsIn(Tier::kRam) == 2);
  CHECK(Serve(rig, "bb") == 2);
}

TEST_CASE("a hit behind a stalled read is declined for the queue and a warm one is not") {
  CacheConfig config = Benefit(16, 64);
  CoreRig rig(config);
  for (const char* chain : {"aa", "aa", "bb", "bb"}) Serve(rig, chain);
  rig.Crash();
  rig.Publish("cc");
  rig.Acquire("aa");
  rig.Wait(1s);
  CHECK(rig.Acquire("bb").declined == Decline::kQueueTooLong);
  CHECK(rig.Acquire("cc").hit.length == 2);
  // With over a second of prefills in front of it in the engine, the hit is worth the wait.
  for (int i = 0; i < 190; ++i) rig.Acquire(Stranger(i, 30));
  CHECK(rig.Acquire("bb").hit.length == 2);
}

TEST_CASE("RAM that once looked slow is tried again") {
  CoreRig rig(Benefit(8, 0));
  rig.Publish("aa");
  Must(rig.StartLoad("aa", rig.Acquire("aa").lease, {}));
  rig.Wait(1s);
  rig.Settle();
  CHECK(rig.Acquire("aa").declined == Decline::kSlowerThanPrefill);
  rig.Wait(5min);
  CHECK(rig.Restore("aa").valid_length == 2);
  CHECK(rig.Restore("aa").valid_length == 2);
}

TEST_CASE("an SSD that has never been measured is not written off on the default speed") {
  CacheConfig config = Benefit(8, 64);
  config.policy.prefill_per_token = 10us;
  CoreRig rig(config);
  for (const char* chain : {"aa", "aa", "bb", "bb"}) Serve(rig, chain);
  CHECK(Decided(rig, Action::kSample, Reason::kStaleEstimate));
  CHECK(rig.Indexed().size() == 4);
}

TEST_CASE("a large snapshot is worth the whole prefix that it makes usable") {
  CacheConfig config = Benefit(512, 1024);
  config.policy.fixed_costs = true;
  CoreRig rig(config, {Tokens(1), {{}, {HitRule::kSnapshot}}});
  const std::string chain(20, 'a');
  rig.Publish(chain, {.to = 19});
  rig.pages_of = [&](const std::string& key) { return key == chain ? 100 : 1; };
  rig.Publish(chain, {.from = 19, .group = 1});
  rig.StartFlush();
  rig.Settle();
  CHECK(rig.Indexed().contains(chain));
}

TEST_CASE("writes stay within the daily budget") {
  CacheConfig config = Benefit(8, 1000);
  config.policy.writes_per_day = kPageSize * 80;
  CoreRig rig(config);
  for (int i = 0; i < 200; ++i) Serve(rig, Stranger(i / 2));
  CHECK(rig.writes > 5);
  CHECK(rig.writes <= 21);
  CHECK(Decided(rig, Action::kRefuse, Reason::kWriteBudget));
}

}  // namespace
}  // namespace kvtier::daemon
