// Random operations on the core, compared with trivial references. CoreRig adds the checks that
// hold for every order.
#include <algorithm>
#include <list>
#include <random>

#include "tests/support/checks.h"
#include "tests/support/core_rig.h"

namespace kvtier::daemon {
namespace {

std::string RandomChain(std::mt19937& random, size_t longest) {
  std::string chain(1 + random() % longest, 'a');
  for (size_t i = 0; i < chain.size(); ++i) chain[i] += i == 0 ? random() % 4 : random() % 4 / 3;
  return chain;
}

// A list, most recent first. Touching a chain from its tip keeps every ancestor ahead of its
// descendants, so cutting off the tail evicts leaves first.
struct ReferenceLru {
  uint32_t Serve(const std::string& chain) {
    uint32_t hit = 0;
    while (hit < chain.size() && std::count(keys.begin(), keys.end(), chain.substr(0, hit + 1)) > 0)
      ++hit;
    for (size_t length = chain.size(); length > 0; --length) {
      keys.remove(chain.substr(0, length));
      keys.push_front(chain.substr(0, length));
    }
    keys.resize(std::min(keys.size(), capacity));
    return hit;
  }

  size_t capacity;
  std::list<std::string> keys;
};

TEST_CASE("requests served one by one hit exactly what a plain LRU list hits") {
  const auto [ram, ssd] = GENERATE(table<uint64_t, uint64_t>({{40, 0}, {7, 0}, {16, 60}, {4, 30}}));
  const unsigned seed = GENERATE(1U, 2U, 3U);
  CAPTURE(ram, ssd, seed);
  std::mt19937 random(seed);
  CoreRig rig(CoreRig::Pages(ram, ssd));
  ReferenceLru reference{std::max(ram, ssd)};
  for (int request = 0; request < 300; ++request) {
    const std::string chain = RandomChain(random, 10);
    CAPTURE(request, chain);
    const uint32_t hit = rig.Restore(chain).valid_length;
    REQUIRE(hit == reference.Serve(chain));
    if (hit < chain.size()) rig.Publish(chain, {.from = hit});
    if (ssd == 0) continue;
    std::set<std::string> indexed;
    for (const auto& [key, parent] : rig.Indexed()) indexed.insert(key);
    REQUIRE(indexed == std::set(reference.keys.begin(), reference.keys.end()));
  }
}

TEST_CASE("with room for everything the hit is the longest length that satisfies every group") {
  const unsigned seed = GENERATE(range(0U, 24U));
  CAPTURE(seed);
  std::mt19937 random(seed);
  Shape shape{Tokens(1), {}, 1 + seed % 2, 1 + seed / 2 % 2};
  for (size_t count = 1 + random() % 3; count > 0; --count) {
    const auto rule = static_cast<HitRule>(random() % 3);
    shape.groups.push_back(
        {rule, rule == HitRule::kTrailingWindow ? 1 + static_cast<uint32_t>(random() % 3) : 0,
         random() % 2 == 0});
  }
  CoreRig rig(CoreRig::Pages(2048, 0), shape);
  std::set<std::tuple<std::string, uint32_t, uint32_t>> published;
  const auto stored_as = [&](uint32_t group, uint32_t shard) {
    return shape.groups[group].replicated ? shard / shape.tensor_parallel : shard;
  };
  const auto satisfied = [&](const std::string& chain, uint32_t have, uint32_t length) {
    for (uint32_t group = 0; group < shape.groups.size(); ++group) {
      const Group& needs = shape.groups[group];
      const uint32_t window =
          needs.rule == HitRule::kEverySegment ? length : std::max(needs.window_segments, 1U);
      for (uint32_t end = length; end > have && length - end < window; --end) {
        for (uint32_t shard = 0; shard < shape.shards(); ++shard) {
          if (!published.contains({chain.substr(0, end), group, stored_as(group, shard)}))
            return false;
        }
      }
    }
    return true;
  };

  for (int round = 0; round < 200; ++round) {
    const std::string chain = "a" + RandomChain(random, 5).substr(1);
    const uint32_t from = random() % chain.size();
    const uint32_t group = random() % shape.groups.size();
    const uint32_t shard = random() % shape.shards();
    const std::vector<Outcome> outcomes =
        rig.Publish(chain, {.from = from,
                            .to = from + 2,
                            .group = group,
                            .shard = shard,
                            .chain_from = random() % 2 == 0 ? from : 0});
    for (uint32_t i = 0; i < outcomes.size(); ++i) {
      const bool fresh =
          published.emplace(chain.substr(0, from + i + 1), group, stored_as(group, shard)).second;
      REQUIRE(outcomes[i] == (fresh ? Outcome::kStored : Outcome::kDuplicate));
    }
    const uint32_t have = random() % chain.size();
    uint32_t expected = chain.size();
    while (expected > have && !satisfied(chain, have, expected)) --expected;
    CAPTURE(round, chain, have);
    REQUIRE(rig.Probe(chain, have).length == expected);
  }
}

// Starts, completes, cancels and breaks things in random order.
class Churn {
 public:
  Churn(CoreRig& rig, const CacheConfig& config, const Shape& shape, unsigned seed)
      : rig_(rig), config_(config), shape_(shape), random_(seed) {
    rig_.Attach(kOther);
  }

  // Makes the two workers the tenants "b" and "c", and keeps the operator's chores to "b".
  void SplitIntoTenants() {
    rig_.AttachAs(CoreRig::kWorker, "b");
    rig_.AttachAs(kOther, "c");
    scope_.tenant = "b";
  }

  void Act() {
    const unsigned roll = random_() % 202;
    if (roll < 120) {
      rig_.Step(random_());
    } else if (roll < 142) {
      Publish();
    } else if (roll < 158) {
      Acquire();
    } else if (roll < 180) {
      UseLease();
    } else if (roll < 200) {
      Disturb(roll - 180);
    } else {
      Operate();
    }
    std::erase_if(views_, [&](const auto& view) {
      const bool open = rig_.cache().IsOpenView(view.second, view.first);
      if (open) rig_.CheckView(view.first);
      return !open && rig_.IsFinished(view.first);
    });
  }

  // With nothing else happening, everything that was started must end by itself.
  void WindDown() {
    rig_.reads_to_fail = rig_.writes_to_fail = rig_.commits_to_fail = rig_.copies_to_fail = 0;
    rig_.failing_store = rig_.hung_store = std::nullopt;
    if (closed_) rig_.OpenStore(*closed_);
    for (size_t store = 0; store < config_.stores.size(); ++store)
      rig_.cache().SetReserve(store, absl::OkStatus());
    Complete({Chore::kUnpin});
    const auto all_in_service = [&] {
      return config_.stores.empty() ||
             rig_.cache().Status().worst_store().condition == SsdCondition::kInService;
    };
    // A load waits two seconds for a view to close, so each view that opens restarts the count.
    for (int second = 0, until = 3; second < until || !all_in_service(); ++second) {
      REQUIRE(second < 70);
      const auto open_before = OpenViews();
      rig_.Settle();
      if (OpenViews() > open_before) until = second + 3;
      rig_.Wait(std::chrono::seconds(1));
    }
    rig_.Settle();
    for (const TransferId id : started_) REQUIRE(rig_.IsFinished(id));
    rig_.cache().DetachWorker(kOther);
    rig_.cache().DetachWorker(CoreRig::kWorker);
    rig_.Attach(CoreRig::kWorker);
    rig_.Settle();
  }

 private:
  static constexpr WorkerId kOther{2};
  struct Held {
    std::string chain;
    uint32_t have;
    Acquired acquired;
    WorkerId owner;
  };

  ptrdiff_t OpenViews() {
    return std::ranges::count_if(
        views_, [&](const auto& view) { return rig_.cache().IsOpenView(view.second, view.first); });
  }
  WorkerId AnyWorker() { return random_() % 2 == 0 ? CoreRig::kWorker : kOther; }
  StoreId AnyStore() { return Below(config_.stores.size()); }
  uint32_t Below(size_t bound) { return random_() % bound; }

  void Publish() {
    const std::string chain = RandomChain(random_, 8);
    const uint32_t from = random_() % 4 == 0 ? Below(chain.size()) : 0;
    started_.push_back(Must(rig_.StartPublish(chain, {from,
                                                      UINT32_MAX,
                                                      Below(shape_.groups.size()),
                                                      Below(shape_.shards()),
                                                      Below(from + 1),
                                                      AnyWorker(),
                                                      {},
                                                      false,
                                                      config_.keeps_notes && Below(2) == 0})));
  }

  void Acquire() {
    Held held{RandomChain(random_, 8), 0, {}, AnyWorker()};
    if (random_() % 4 == 0) held.have = Below(held.chain.size());
    held.acquired =
        rig_.Acquire(held.chain, held.have, random_() % 2 == 0 ? "" : held.chain.substr(0, 2),
                     held.owner, {Below(2)});
    if (held.acquired.lease != LeaseId{}) leases_.push_back(held);
  }

  void UseLease() {
    if (leases_.empty()) return;
    const auto held = leases_.begin() + Below(leases_.size());
    const uint32_t length = held->acquired.hit.length;
    const uint32_t group = Below(shape_.groups.size());
    const CoreRig::Part part{
        group == 0 ? held->have : length - 1,
        length,
        group,
        Below(shape_.shards()),
        0,
        AnyWorker(),
        std::array{Site(), Site{.on_device = true}, CoreRig::OnGpu(0), CoreRig::OnGpu(1)}[Below(4)],
        Below(3) == 0};
    const unsigned use = random_() % 5;
    if (use < 2) {
      rig_.cache().Release(held->owner, held->acquired.lease);
      leases_.erase(held);
      return;
    }
    const auto id = use == 2 ? rig_.StartView(held->chain, held->acquired.lease, part)
                             : rig_.StartLoad(held->chain, held->acquired.lease, part);
    if (absl::IsNotFound(id.status())) return;  // It has expired or been replaced.
    started_.push_back(Must(id));
    if (use == 2) views_.emplace_back(*id, part.worker);
  }

  void Operate() {
    Cache& cache = rig_.cache();
    const unsigned roll = Below(8);
    if (roll < 4 && config_.stores.empty()) return;
    if (roll < 3 && scope_.tenant) return;  // A lowered budget may take from any tenant.
    if (roll < 3) {
      StoreSize smaller = config_.stores.front();
      smaller.data = RoundDown(smaller.data / (1 + roll), kPageSize);
      started_.push_back(rig_.StartResize(smaller, Below(2) == 0, AnyStore()));
    } else if (roll == 3) {
      cache.SetReserve(AnyStore(),
                       Below(2) == 0 ? absl::OkStatus() : absl::ResourceExhaustedError("full"));
    } else {
      Complete({std::array{Chore::kRemoveIdle, Chore::kEvictDown, Chore::kPin,
                           Chore::kUnpin}[roll - 4]});
    }
  }

  // One store at a time fails, hangs or is closed, until the next call.
  void BreakOrMendStore() {
    if (config_.stores.size() < 2) return;
    if (closed_) rig_.OpenStore(*std::exchange(closed_, std::nullopt));
    rig_.failing_store = rig_.hung_store = std::nullopt;
    const unsigned roll = Below(4);
    if (roll == 0) rig_.failing_store = AnyStore();
    if (roll == 1) rig_.hung_store = AnyStore();
    if (roll == 2) rig_.CloseStore(*(closed_ = AnyStore()));
    for (int second = 0; roll == 1 && Below(40) > 0 && second < 25; ++second)
      rig_.Wait(std::chrono::seconds(1));
  }

  void Complete(Sweep sweep) {
    sweep.scope = scope_;
    sweep.down_to = rig_.cache().Status().capacity[Tier::kSsd] / 4;
    while (rig_.cache().Continue(sweep)) {
    }
  }

  void Disturb(unsigned roll) {
    if (roll < 5 && !started_.empty())
      rig_.cache().Cancel(
          started_[started_.size() - 1 - Below(std::min<size_t>(started_.size(), 4))]);
    if (roll >= 5 && roll < 12) rig_.Wait(std::chrono::milliseconds(roll == 5 ? 8000 : 300));
    if (roll == 12) rig_.DamageOnSsd(RandomChain(random_, 3));
    if (roll == 13) ++rig_.reads_to_fail;
    if (roll == 14) ++(random_() % 2 == 0 ? rig_.writes_to_fail : rig_.commits_to_fail);
    if (roll == 15) started_.push_back(rig_.StartFlush());
    if (roll == 18) ++rig_.copies_to_fail;
    if (roll == 19) BreakOrMendStore();
    if (roll == 16) {
      rig_.cache().DetachWorker(kOther);
      rig_.Attach(kOther);
    }
    if (roll == 17 && random_() % 4 == 0) {
      rig_.Crash();
      closed_.reset();
      rig_.Attach(kOther);
      started_.clear();
      views_.clear();
    }
  }

  CoreRig& rig_;
  const CacheConfig config_;
  const Shape shape_;
  std::mt19937 random_;
  Scope scope_;
  std::optional<StoreId> closed_;
  std::vector<Held> leases_;
  std::vector<TransferId> started_;
  std::vector<std::pair<TransferId, WorkerId>> views_;
};

TEST_CASE("under churn and faults no page is wrong and nothing hangs or leaks") {
  const unsigned seed = GENERATE(range(0U, 240U));
  CAPTURE(seed);
  const uint64_t ram = std::array{6, 16, 48}[seed % 3];
  const uint64_t ssd = std::array{0, 12, 64, 200}[seed / 3 % 4];
  const size_t stores = GENERATE(1, 3);
  if (ssd == 0 && stores > 1) return;
  CAPTURE(stores);
  CacheConfig config = CoreRig::Pages(ram, ssd / stores, stores);
  config.policy.kind = GENERATE(PolicyKind::kLru, PolicyKind::kBenefit);
  // The rig's clock jumps, which would make every tier look too slow to use.
  config.policy.fixed_costs = seed % 13 != 0;
  CAPTURE(Name(config.policy.kind));
  for (StoreSize& store : config.stores) {
    if (seed % 2 == 0) store.headroom = store.data / 16;
    if (seed % 7 == 0) store.index = KiB(8);
  }
  if (seed % 11 == 0) config.max_entries = 24;
  config.keeps_notes = seed % 4 == 1 && seed % 11 != 0;
  config.copy_window = config.device_copy_window = kPageSize * 8;
  config.gpu = kPageSize * (seed / 2 % 3) * 5;
  config.gpu_pools = 2;
  Shape shape{.tokens_per_segment = Tokens(1)};
  if (seed % 5 == 0) shape = {Tokens(1), {{.replicated = true}, {HitRule::kSnapshot}}, 2, 1};
  CoreRig rig(config, shape);
  rig.can_punch = seed % 17 > 2;
  rig.Crash();
  rig.encodes = seed / 12 % 3 == 0;
  rig.pages_of = [](const std::string& key) { return 1 + std::hash<std::string>()(key) % 3; };

  Churn churn(rig, config, shape, seed);
  for (int step = 0; step < 1500; ++step) churn.Act();
  churn.WindDown();

  const CacheStatus status = rig.cache().Status();
  CHECK(status.leases + status.loads + status.holds == 0);
  CHECK(status.unwritten == Bytes(0));
  CHECK(status.counters.transient == Bytes(0));
  const Bytes saved = kPageSize * (rig.encodes ? status.counters.tiers[Tier::kSsd].segments : 0);
  CHECK(status.unique <= status.used[Tier::kRam] + status.used[Tier::kSsd] + saved);
  CHECK(status.counters.tiers[Tier::kSsd].segments >= rig.Indexed().size());
  for (size_t store = 0; store < status.stores.size(); ++store)
    CHECK(status.stores[store].segments >= rig.Indexed(store).size());
  CHECK(status.pinned + status.SumOfStores(&StoreStatus::pinned) == Bytes(0));
  // A leaked pin or extent would leave less than the whole of RAM for one segment.
  rig.pages_of = [&, usual = rig.pages_of](const std::string& key) {
    return key == "z" ? ram : usual(key);
  };
  const Outcome outcome = rig.Publish("z").front();
  if (outcome == Outcome::kStored && ssd == 0)
    CHECK(rig.cache().Status().used[Tier::kGpu] == Bytes(0));
  CHECK((outcome == Outcome::kStored ||
         (outcome == Outcome::kDeclined && config.policy.kind == PolicyKind::kBenefit)));
}

TEST_CASE(
    "through other tenants' churn, faults and restarts, limits hold and a reserve loses nothing") {
  constexpr WorkerId kQuiet{3};
  const unsigned seed = GENERATE(range(0U, 96U));
  CAPTURE(seed);
  const uint64_t ram = std::array{24, 48}[seed % 2];
  const uint64_t ssd = std::array{0, 48, 120}[seed / 2 % 3];
  const size_t stores = seed / 6 % 2 == 0 ? 1 : 3;
  CacheConfig config = CoreRig::Pages(ram, ssd / stores, stores);
  config.policy = {.kind = seed / 12 % 2 == 0 ? PolicyKind::kLru : PolicyKind::kBenefit,
                   .fixed_costs = true};
  config.gpu_pools = 2;
  config.tenant_idle_time = std::chrono::seconds(1);  // So that only its reserves protect "a".
  for (StoreSize& store : config.stores) {
    if (seed % 5 == 0) store.headroom = store.data / 16;
    if (seed % 7 == 0) store.index = KiB(8);
  }
  const TierQuota reserve{kPageSize * 6};
  const Bytes limit = kPageSize * 9;
  config.quotas = {
      {"a", {.ram = reserve, .ssd = reserve}},
      {"c", {.weight = 1 + seed % 3, .ram = {.limit = limit}, .ssd = {.limit = limit}}}};
  CoreRig rig(config);
  rig.pages_of = [](const std::string& key) {
    return key[0] == 'z' ? 2 : 1 + std::hash<std::string>()(key) % 3;
  };
  rig.AttachAs(kQuiet, "a");
  rig.Publish("zzz", {.worker = kQuiet});
  rig.StartFlush();
  rig.Settle();
  const size_t indexed = rig.Indexed().size();
  REQUIRE(indexed == (ssd == 0 ? 0 : 3));

  Churn churn(rig, config, {.tokens_per_segment = Tokens(1)}, seed);
  churn.SplitIntoTenants();
  bool has_restarted = false;
  for (int step = 0; step < 1500; ++step) {
    const Bytes before = rig.TenantNamed("c").ssd;
    const size_t recoveries = rig.recoveries;
    churn.Act();
    has_restarted = has_restarted || rig.cache().OpenedBy(kQuiet).empty();
    const TenantStatus limited = rig.TenantNamed("c");
    // One of several stores can bring back rows for which the others have been given the room
    // since.
    const bool brought_back = stores > 1 && rig.recoveries > recoveries;
    if (limited.ram > limit || (limited.ssd > std::max(limit, before) && !brought_back))
      FAIL("a limit is passed in step " << step);
    if (!has_restarted && rig.TenantNamed("a").ram < reserve.reserve)
      FAIL("RAM is lost in step " << step);
  }
  churn.WindDown();

  rig.Wait(std::chrono::seconds(11));
  CHECK(rig.TenantNamed("c").ssd <= limit);
  rig.Attach(kQuiet);
  if (ssd > 0 || !has_restarted) CHECK(rig.LengthFor(kQuiet, "zzz") == 3);
  const CacheStatus status = rig.cache().Status();
  Bytes in_ram;
  Bytes on_ssd;
  for (const TenantStatus& tenant : rig.cache().ListTenants()) {
    in_ram += tenant.ram;
    on_ssd += tenant.ssd;
  }
  CHECK(in_ram == status.used[Tier::kRam]);
  CHECK(on_ssd == status.used[Tier::kSsd]);
  CHECK(status.leases + status.loads + status.holds == 0);
}

TEST_CASE("a watcher that applies every step knows what Probe knows") {
  constexpr WorkerId kWatcher{3};
  const unsigned seed = GENERATE(range(0U, 48U));
  CAPTURE(seed);
  CacheConfig config = CoreRig::Pages(16, std::array{0, 16, 64}[seed % 3], 1 + seed / 3 % 2);
  config.gpu_pools = 2;
  config.keeps_notes = true;
  config.most_unread_changes = seed % 4 == 0 ? 3 : 1000;
  const Shape shape{Tokens(1), {{}}, 1 + seed / 6 % 2};
  CoreRig rig(config, shape);
  Churn churn(rig, config, shape, seed);
  WatchId watch{};
  std::map<std::string, WatchedPosition> known;
  std::mt19937 random(seed);
  for (int step = 0; step < 1000; ++step) {
    churn.Act();
    Cache& cache = rig.cache();
    if (cache.OpenedBy(kWatcher).empty()) {
      rig.Attach(kWatcher);
      watch = Must(cache.BeginWatch(kWatcher, {}));
    }
    if (step % 10 != 0) continue;
    for (bool more = true; more;) {
      const WatchStep next = Must(cache.NextOfWatch(kWatcher, {}, watch));
      if (next.reset != Reset::kNone) known.clear();
      for (const WatchedPosition& position : next.positions) {
        known[position.key.substr(0, position.key.find('.'))] = position;
        if (position.note && *position.note != "note of " + position.key) FAIL("a wrong note");
      }
      more = !next.positions.empty() || next.reset != Reset::kNone;
    }
    const std::string chain = RandomChain(random, 8);
    Hit expected;
    size_t in_ram = 0;
    for (; expected.length < chain.size() && known[chain.substr(0, expected.length + 1)].stored;
         ++expected.length)
      in_ram += known[chain.substr(0, expected.length + 1)].in_ram ? 1 : 0;
    const Hit hit = rig.Probe(chain);
    REQUIRE(hit.length == expected.length);
    REQUIRE(hit.PositionsIn(Tier::kRam) == in_ram);
  }
}

}  // namespace
}  // namespace kvtier::daemon
