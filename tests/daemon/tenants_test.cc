// How tenants share the cache core.
#include "tests/support/checks.h"
#include "tests/support/core_rig.h"

namespace kvtier::daemon {
namespace {

constexpr WorkerId kTeamA{2};
constexpr WorkerId kTeamB{3};
constexpr WorkerId kTeamC{4};

CacheConfig Shared(uint64_t ram, uint64_t ssd, PolicyKind policy = PolicyKind::kLru) {
  CacheConfig config = CoreRig::Pages(ram, ssd);
  config.policy = {.kind = policy, .fixed_costs = true};
  return config;
}

class Teams : public CoreRig {
 public:
  explicit Teams(const CacheConfig& config) : CoreRig(config) { AttachAll(); }

  void AttachAll() {
    AttachAs(kTeamA, "a");
    AttachAs(kTeamB, "b");
    AttachAs(kTeamC, "c");
  }
  static std::string Prompt(size_t number, size_t length) {
    std::string chain(length, 'x');
    chain[0] = static_cast<char>('0' + number);
    return chain;
  }
  // Serves the prompts with these numbers, as an engine would.
  void Serve(WorkerId team, size_t first, size_t count, size_t length = 4) {
    for (size_t number = first; number < first + count; ++number) {
      cache().Release(team, Acquire(Prompt(number, length), 0, "", team).lease);
      Publish(Prompt(number, length), {.worker = team});
    }
  }
  size_t Kept(WorkerId team, size_t count, size_t length = 4) {
    size_t positions = 0;
    for (size_t number = 0; number < count; ++number)
      positions += LengthFor(team, Prompt(number, length));
    return positions;
  }
  uint64_t RamOf(const std::string& tenant) const { return TenantNamed(tenant).ram / kPageSize; }
  uint64_t SsdOf(const std::string& tenant) const { return TenantNamed(tenant).ssd / kPageSize; }
};

TEST_CASE("a flood evicts nothing of a working set that is within an equal share") {
  const PolicyKind policy = GENERATE(PolicyKind::kLru, PolicyKind::kBenefit);
  const uint64_t ssd = GENERATE(0, 64);
  const size_t length =
      GENERATE(4, 30);  // The long prompts hold more than a share while published.
  CAPTURE(Name(policy), ssd, length);
  Teams teams(Shared(32, ssd, policy));
  const size_t prompts = ssd == 0 ? 4 : 8;
  for (int round = 0; round < 2; ++round) teams.Serve(kTeamA, 0, prompts);
  teams.StartFlush();
  teams.Settle();
  teams.Serve(kTeamB, 0, 60, length);
  CHECK(teams.Kept(kTeamA, prompts) == 4 * prompts);
  CHECK(teams.RamOf("a") >= 16);
}

TEST_CASE("unused share is lent, and taken back by weight") {
  CacheConfig config = Shared(48, 0, GENERATE(PolicyKind::kLru, PolicyKind::kBenefit));
  const uint32_t weight = GENERATE(1, 3);
  config.quotas["a"].weight = weight;
  Teams teams(config);
  for (int round = 0; round < 3; ++round) teams.Serve(kTeamB, 0, 12);
  REQUIRE(teams.RamOf("b") == 48);
  teams.Serve(kTeamA, 0, 40);
  CHECK(teams.RamOf("a") == 48 * weight / (weight + 1));
  CHECK(teams.RamOf("a") + teams.RamOf("b") == 48);
}

TEST_CASE("a tenant that has been idle for long keeps only its reserve") {
  CacheConfig config = Shared(32, 0);
  config.quotas["a"].ram.reserve = kPageSize * 4;
  Teams teams(config);
  teams.Serve(kTeamA, 0, 2);
  teams.Serve(kTeamC, 0, 2);
  teams.Wait(config.tenant_idle_time);
  teams.Serve(kTeamB, 0, 20);
  CHECK(teams.RamOf("a") == 4);
  CHECK(teams.RamOf("c") == 0);
}

TEST_CASE("an idle tenant's segments outlast older ones of a tenant that is over its share") {
  const CacheConfig config = Shared(32, 0);
  Teams teams(config);
  teams.Serve(kTeamB, 0, 7);
  teams.Serve(kTeamA, 0, 1);
  teams.Wait(config.tenant_idle_time);
  teams.Serve(kTeamB, 7, 7);
  CHECK(teams.Kept(kTeamA, 1) == 4);
  teams.Serve(kTeamB, 14, 1);
  CHECK(teams.Kept(kTeamA, 1) == 0);
}

TEST_CASE("a reserve is lent while unused, and won back beyond an equal share") {
  CacheConfig config = Shared(32, 0);
  config.quotas["a"].ram.reserve = kPageSize * 28;
  Teams teams(config);
  teams.Serve(kTeamB, 0, 8);
  REQUIRE(teams.RamOf("b") == 32);
  teams.Serve(kTeamA, 0, 7);
  teams.Serve(kTeamB, 8, 8);
  CHECK(teams.Kept(kTeamA, 7) == 28);
}

TEST_CASE("a limited tenant evicts its own oldest, and restores a prompt longer than its RAM") {
  CacheConfig config = Shared(64, 64);
  config.quotas["b"] = {.ram = {.limit = kPageSize * 4}, .ssd = {.limit = kPageSize * 12}};
  Teams teams(config);
  teams.Serve(kTeamB, 0, 3, 12);
  CHECK(teams.RamOf("b") == 4);
  CHECK(teams.SsdOf("b") == 12);
  CHECK(teams.Kept(kTeamB, 2, 12) == 0);
  const std::string last = Teams::Prompt(2, 12);
  const Acquired acquired = teams.Acquire(last, 0, "", kTeamB);
  const TransferId load = Must(teams.StartLoad(last, acquired.lease, {.worker = kTeamB}));
  teams.Settle();
  CHECK(teams.ResultOf<LoadFinished>(load).value().valid_length == 12);
}

TEST_CASE("a publish at its tenant's limit ends at once, though another tenant's transfers run") {
  CacheConfig config = Shared(64, 0);
  config.quotas["b"].ram.limit = kPageSize * 2;
  Teams teams(config);
  teams.Publish("ab", {.worker = kTeamB});
  teams.confirm = false;
  Must(teams.StartPublish("ab", {.worker = kTeamA}));
  CHECK(teams.Publish("abc", {.worker = kTeamB}).back() == Outcome::kNoRoom);
}

TEST_CASE("a lowered limit is reached without any traffic, and loses no unwritten segment") {
  Teams teams(Shared(64, 128));
  teams.stall_writes = true;
  teams.Serve(kTeamB, 0, 10);
  teams.cache().SetQuota("b", Quota{.ram = {.limit = kPageSize * 4}});
  const auto let_time_pass = [&] {
    for (int second = 0; second < 3; ++second) {
      teams.Wait(std::chrono::seconds(1));
      teams.Settle();
    }
  };
  let_time_pass();
  teams.stall_writes = false;
  let_time_pass();
  CHECK(teams.RamOf("b") == 4);
  CHECK(teams.Kept(kTeamB, 10) == 40);
  teams.cache().SetQuota("b", Quota{.ssd = {.limit = kPageSize * 8}});
  let_time_pass();
  CHECK(teams.SsdOf("b") == 8);
}

TEST_CASE("a flood of small segments that fills the index or the entries takes none of another's") {
  CacheConfig config = Shared(GENERATE(32, 400), 1000);
  GENERATE(true, false) ? (void)(config.max_entries = 40)
                        : (void)(config.stores[0].index = KiB(16));
  Teams teams(config);
  teams.pages_of = [](const std::string& key) { return key[0] == '0' ? 16 : 1; };
  teams.Serve(kTeamA, 0, 1, 8);
  teams.Serve(kTeamB, 1, 40);
  CHECK(teams.Kept(kTeamA, 1, 8) == 8);
}

TEST_CASE("a long prompt of large segments takes none of another tenant's many small ones") {
  Teams teams(Shared(32, 100));
  teams.pages_of = [](const std::string& key) { return key[0] == '9' ? 8 : 1; };
  teams.Serve(kTeamA, 0, 9);
  teams.Serve(kTeamB, 9, 1, 30);
  CHECK(teams.Kept(kTeamA, 9) == 36);
}

TEST_CASE("a borrower cannot keep RAM by leasing it, or by holding idle leases") {
  Teams teams(Shared(32, GENERATE(0, 200)));
  teams.Serve(kTeamB, 0, 7);
  for (size_t number = 0; number < 7; ++number)
    teams.Acquire(Teams::Prompt(number, 4), 0, "", kTeamB);
  teams.Wait(std::chrono::seconds(3));
  teams.Serve(kTeamA, 0, 12);
  CHECK(teams.RamOf("a") == 16);
}

TEST_CASE("a tenant that is starved at its own limit ends no other tenant's idle publish") {
  CacheConfig config = Shared(64, 0);
  config.quotas["b"].ram.limit = kPageSize * 2;
  Teams teams(config);
  teams.Publish("ab", {.worker = kTeamB});
  teams.confirm = false;
  const TransferId slow = Must(teams.StartPublish("ab", {.worker = kTeamA}));
  teams.Settle();
  teams.Wait(std::chrono::seconds(3));
  teams.Publish("abc", {.worker = kTeamB});
  CHECK_FALSE(teams.IsFinished(slow));
}

TEST_CASE("a tenant over a lowered limit trades segments one for one") {
  Teams teams(Shared(256, 0));
  teams.Serve(kTeamB, 0, 50);
  teams.cache().SetQuota("b", Quota{.ram = {.limit = kPageSize * 8}});
  const std::string key = "k";
  Must(teams.cache().StartPublish({TransferId{1 << 20},
                                   kTeamB,
                                   {teams.SpaceOf(kTeamB), {key, 1}},
                                   0,
                                   {{0, 0, kPageSize}},
                                   Time::max()}));
  CHECK(teams.RamOf("b") == 200);
}

TEST_CASE("a lowered SSD limit is met although the prompts end in RAM") {
  Teams teams(Shared(4, 128));
  teams.Serve(kTeamB, 0, 1, 30);
  teams.cache().SetQuota("b", Quota{.ssd = {.limit = kPageSize * 8}});
  teams.Wait(std::chrono::seconds(1));
  CHECK(teams.SsdOf("b") == 8);
}

TEST_CASE("a tenant's write does not wait behind another's backlog") {
  CacheConfig config = Shared(64, 256);
  config.write_window = kPageSize;
  Teams teams(config);
  teams.stall_writes = true;
  teams.Serve(kTeamB, 0, 10);
  teams.Serve(kTeamA, 0, 1);
  teams.stall_writes = false;
  while (teams.SsdOf("a") < 4) REQUIRE(teams.Step());
  CHECK(teams.SsdOf("b") <= 6);
}

TEST_CASE("a namespace from an index without tenants is charged to its tenant once it is opened") {
  CoreRig rig(Shared(8, 16, GENERATE(PolicyKind::kLru, PolicyKind::kBenefit)));
  rig.Publish("abc");
  rig.StartFlush();
  rig.Settle();
  rig.Crash();
  rig.Attach(kTeamA, "a");
  CHECK(rig.TenantNamed("a").ssd == kPageSize * 3);
  CHECK(rig.TenantNamed("").ssd == Bytes(0));
  for (Sweep prune{Chore::kEvictDown, {.tenant = "a"}}; rig.cache().Continue(prune);) {
  }
  CHECK(rig.Probe("abc").length == 0);
}

TEST_CASE("the metrics name only configured tenants, and a bounded number of models") {
  CacheConfig config = Shared(8, 0);
  config.quotas["named"] = {};
  Cache cache(config);
  for (unsigned char i = 0; i < 200; ++i) {
    Must(cache.OpenNamespace(CoreRig::kWorker,
                             {.digest = {i},
                              .model = std::to_string(i),
                              .shape = {Tokens(1)},
                              .tenant = i % 2 == 0 ? "named" : "secret " + std::to_string(i)}));
  }
  std::map<std::string, size_t> models;
  for (const auto& [labels, series] : cache.series().all()) ++models[labels.first];
  CHECK(models == std::map<std::string, size_t>{{"named", 17}, {"(other)", 17}});
  cache.SetQuota("named", std::nullopt);
  CHECK(cache.series().all().size() == 17);
}

}  // namespace
}  // namespace kvtier::daemon
