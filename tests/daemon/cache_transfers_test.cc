// How the core moves segments, and what it does when a move fails or stalls.
#include "base/limits.h"
#include "tests/support/checks.h"
#include "tests/support/core_rig.h"

namespace kvtier::daemon {
namespace {

using enum Outcome;

TEST_CASE("concurrent requests for a segment share one read and one write") {
  CoreRig rig(CoreRig::Pages(16, 16));
  for (int i = 0; i < 100; ++i) Must(rig.StartPublish("abc", {}));
  rig.Settle();
  CHECK(rig.copies == 3);
  CHECK(rig.writes == 3);

  rig.Crash();
  std::vector<TransferId> loads(100);
  for (TransferId& load : loads) load = Must(rig.StartLoad("abc", rig.Acquire("abc").lease, {}));
  rig.Settle();
  CHECK(rig.reads == 3);
  for (const TransferId load : loads)
    CHECK(rig.ResultOf<LoadFinished>(load).value().valid_length == 3);
}

TEST_CASE("acquire reads ahead and the segments stay promoted") {
  CoreRig rig(CoreRig::Pages(16, 16));
  rig.Publish("abc");
  rig.Crash();
  CHECK(rig.Acquire("abc").hit == Hit{3, {{Tier::kSsd, 3}}});
  rig.Settle();
  CHECK(rig.Probe("abc") == Hit{3, {{Tier::kRam, 3}}});
}

TEST_CASE("a damaged segment shortens the hit and can be published again") {
  CoreRig rig(CoreRig::Pages(4, 16));
  rig.Publish("abcd");
  rig.Crash();
  rig.DamageOnSsd("abc");
  const LoadFinished load = rig.Restore("abcd");
  CHECK(load.valid_length == 2);
  CHECK(load.shortfall == Shortfall::kDamaged);
  CHECK(rig.cache().counters().suffix_tokens() == Tokens(2));
  CHECK(rig.cache().counters().tiers[Tier::kSsd].tallies[Tally::kColdDamaged] == 1);
  CHECK(rig.Probe("abcd").length == 2);
  CHECK(rig.Publish("abcd") == std::vector{kDuplicate, kDuplicate, kStored, kDuplicate});
  CHECK(rig.Restore("abcd").valid_length == 4);
}

TEST_CASE("a failed load of a hybrid model leaves the engine with what it had") {
  CoreRig rig(CoreRig::Pages(4, 16), {Tokens(1), {{}, {HitRule::kSnapshot}}});
  rig.Publish("abc");
  rig.Publish("abc", {.from = 2, .group = 1});
  rig.Crash();
  rig.DamageOnSsd("ab");
  CHECK(rig.Restore("abc").valid_length == 0);
}

TEST_CASE("a read error drops nothing unless it keeps coming") {
  CoreRig rig(CoreRig::Pages(4, 16));
  rig.Publish("a");
  rig.Crash();
  const size_t failures = GENERATE(2, 3, 4);
  for (size_t i = 0; i < failures; ++i) {
    rig.reads_to_fail = 1;
    CHECK(rig.Restore("a").shortfall == Shortfall::kReadError);
    rig.Wait(
        std::chrono::seconds(1));  // The third takes the SSD out of service, and is blamed on it.
    rig.Settle();
  }
  CHECK(rig.Restore("a").valid_length == (failures < 4 ? 1 : 0));
}

TEST_CASE("a publish is invisible until it is confirmed and is discarded at its deadline") {
  CoreRig rig(CoreRig::Pages(8, 8));
  rig.confirm = false;
  const TransferId first = Must(rig.StartPublish("ab", {}));
  rig.Settle();
  CHECK(rig.Probe("ab").length == 0);
  CHECK(rig.Publish("ab") == std::vector(2, kBeingPublished));

  rig.Wait(std::chrono::minutes(1));
  rig.confirm = true;
  rig.Settle();
  CHECK(rig.ResultOf<PublishFinished>(first).value().outcomes == std::vector(2, kAbandoned));
  CHECK(rig.cache().Status().used[Tier::kRam] == Bytes(0));
  CHECK(rig.cache().Status().entries == 0);
  CHECK(rig.writes == 0);
}

TEST_CASE("a running load outlives its lease and a cancelled one waits for its copies") {
  CoreRig rig(CoreRig::Pages(2, 0));
  rig.Publish("ab");
  const TransferId load = Must(rig.StartLoad("ab", rig.Acquire("ab").lease, {}));
  rig.Wait(std::chrono::minutes(1));
  rig.cache().Cancel(load);
  const TransferId publish = Must(rig.StartPublish("xy", {}));
  CHECK_FALSE(rig.ResultOf<LoadFinished>(load));
  rig.Settle();
  CHECK(rig.ResultOf<LoadFinished>(load).value().valid_length == 2);
  CHECK(rig.ResultOf<PublishFinished>(publish).value().outcomes == std::vector(2, kStored));
}

TEST_CASE("a publish waits for a slow SSD, and a warm hit does not") {
  CoreRig rig(CoreRig::Pages(4, 16));
  rig.stall_writes = true;
  for (const char* chain : {"a", "b", "c", "d"}) rig.Publish(chain);
  const TransferId publish = Must(rig.StartPublish("e", {}));
  rig.Wait(std::chrono::seconds(10));
  rig.Settle();
  CHECK_FALSE(rig.IsFinished(publish));
  CHECK(rig.Restore("d").valid_length == 1);

  rig.stall_writes = false;
  rig.Settle();
  CHECK(rig.ResultOf<PublishFinished>(publish).value().outcomes == std::vector{kStored});
  for (const char* chain : {"a", "b", "c", "d", "e"}) CHECK(rig.Probe(chain).length == 1);
  const CacheCounters& counters = rig.cache().counters();
  CHECK(counters.blocked == std::chrono::seconds(10));
  CHECK(counters.tiers[Tier::kSsd].tallies[Tally::kAdmittedDemotion] == 1);
}

TEST_CASE("a publish that waits for the SSD ends at its deadline, or when the SSD counts as hung") {
  CacheConfig config = CoreRig::Pages(4, 16);
  const bool hung = GENERATE(false, true);
  if (!hung) config.ssd_timeout = std::chrono::hours(1);
  CoreRig rig(config);
  rig.stall_writes = true;
  for (const char* chain : {"a", "b", "c", "d"}) rig.Publish(chain);
  const TransferId publish = Must(rig.StartPublish("e", {}));
  for (int second = 0; second < 60; ++second) {
    rig.Wait(std::chrono::seconds(1));
    rig.Settle();
  }
  CHECK(rig.ResultOf<PublishFinished>(publish).value().outcomes ==
        std::vector{hung ? kStored : kAbandoned});
  CHECK(rig.cache().counters().tiers[Tier::kSsd].tallies[Tally::kRefusedRamNeeded] ==
        (hung ? 1 : 0));
}

TEST_CASE("a burst that fits on the SSD reaches it, however slow the SSD is") {
  CoreRig rig(CoreRig::Pages(8, 64));
  std::vector<TransferId> publishes;
  for (char name = 'a'; name < 'm'; ++name)
    publishes.push_back(Must(rig.StartPublish(std::string(4, name), {})));
  for (bool busy = true; busy; rig.Wait(std::chrono::milliseconds(500))) {
    rig.stall_writes = true;
    rig.Settle();
    rig.stall_writes = false;
    busy = rig.Step();
  }
  for (const TransferId id : publishes)
    CHECK(rig.ResultOf<PublishFinished>(id).value().outcomes == std::vector(4, kStored));
  CHECK(rig.Indexed().size() == 48);
}

TEST_CASE("an ancestor whose write was skipped does not occupy RAM for ever") {
  CoreRig rig(CoreRig::Pages(3, 2));
  rig.pages_of = [](const std::string& key) { return key == "z" ? 3 : 1; };
  rig.Publish("abc", {.from = 1});
  const LeaseId lease = rig.Acquire("abc", 1).lease;
  rig.Publish("abc", {.to = 1});
  REQUIRE_FALSE(rig.Indexed().contains("a"));
  rig.cache().Release(CoreRig::kWorker, lease);
  CHECK(rig.Publish("z") == std::vector{kStored});
  CHECK(rig.Probe("abc").length == 2);
}

TEST_CASE("a lease that fills RAM does not block publishes if the SSD has its segments") {
  CoreRig rig(CoreRig::Pages(4, 16));
  rig.Publish("abcd");
  rig.Acquire("abcd");
  CHECK(rig.Publish("abcde", {.from = 4}) == std::vector{kStored});
  CHECK(rig.Restore("abcde").valid_length == 5);
}

TEST_CASE("a worker's open views are limited") {
  CoreRig rig(CoreRig::Pages(4, 0));
  rig.Publish("a");
  const LeaseId lease = rig.Acquire("a").lease;
  TransferId last{};
  for (size_t i = 0; i < kMaxTransfersPerWorker; ++i) last = Must(rig.StartView("a", lease, {}));
  CHECK_THAT(rig.StartView("a", lease, {}).status(), IsError(Code::kResourceExhausted, "views"));
  rig.cache().Cancel(last);
  Must(rig.StartView("a", lease, {}));
}

TEST_CASE("a failed write fails the flush and is tried again") {
  CoreRig rig(CoreRig::Pages(4, 16));
  rig.writes_to_fail = 2;
  rig.Publish("a");
  const TransferId flush = rig.StartFlush();
  rig.Settle();
  CHECK_THAT(rig.ResultOf<FlushFinished>(flush).value().status,
             IsError(Code::kUnavailable, "injected"));
  CHECK(rig.Indexed().empty());

  rig.Wait(std::chrono::seconds(1));
  rig.Settle();
  CHECK(rig.Indexed().size() == 1);
  CHECK(rig.StatusOf().write_error.ok());
}

TEST_CASE("a flush ends only after the commit of everything before it") {
  CoreRig rig(CoreRig::Pages(8, 16));
  rig.stall_writes = true;
  rig.Publish("abcdef");
  const TransferId flush = rig.StartFlush();
  rig.stall_writes = false;
  while (!rig.IsFinished(flush)) REQUIRE(rig.Step());
  rig.Crash();
  CHECK(rig.Probe("abcdef").length == 6);
}

TEST_CASE("the GPU tier keeps the heads of what its own device has loaded most recently") {
  CacheConfig config = CoreRig::Pages(16, 0);
  config.gpu = kPageSize * 3;
  CoreRig rig(config);
  rig.Publish("abcd");
  rig.Publish("x");
  rig.Restore("abcd");
  rig.Restore("abcd", {.on_device = true});
  CHECK(rig.Probe("abcd", 0, {0}).PositionsIn(Tier::kGpu) == 0);
  rig.Restore("abcd", CoreRig::OnGpu(0));
  CHECK(rig.Probe("abcd", 0, {0}) == Hit{4, {{Tier::kGpu, 3}, {Tier::kRam, 1}}});
  rig.Restore("x", CoreRig::OnGpu(0));
  CHECK(rig.Probe("abcd", 0, {0}) == Hit{4, {{Tier::kGpu, 2}, {Tier::kRam, 2}}});

  rig.Publish(std::string(16, 'z'));
  CHECK(rig.cache().Status().used[Tier::kGpu] == Bytes(0));
}

TEST_CASE("each GPU has a pool of its own, and a GPU hit is one only for a worker on that GPU") {
  CacheConfig config = CoreRig::Pages(8, 32);
  config.gpu = kPageSize * 2;
  config.gpu_pools = 2;
  CoreRig rig(config);
  rig.Publish("ab");
  rig.Restore("ab", CoreRig::OnGpu(0));
  rig.Publish("xy");
  rig.Restore("xy", CoreRig::OnGpu(1));
  rig.Publish("zzzzzzzz");
  const Hit on_gpu{2, {{Tier::kGpu, 2}}};
  const Hit on_ssd{2, {{Tier::kSsd, 2}}};
  CHECK(rig.Probe("ab", 0, {0}) == on_gpu);
  CHECK(rig.Probe("xy", 0, {1}) == on_gpu);

  rig.reads = 0;
  const LoaderPools elsewhere = GENERATE(LoaderPools{}, LoaderPools{std::nullopt}, LoaderPools{1});
  CHECK(rig.Acquire("ab", 0, "", CoreRig::kWorker, {0}).hit == on_gpu);
  rig.Settle();
  CHECK(rig.reads == 0);
  CHECK(rig.Acquire("ab", 0, "", CoreRig::kWorker, elsewhere).hit == on_ssd);
  rig.Settle();
  CHECK(rig.reads == 2);

  rig.Restore("ab", CoreRig::OnGpu(1));
  rig.copies_to_fail = 1;
  CHECK(rig.Restore("ab", CoreRig::OnGpu(0)).shortfall == Shortfall::kDeviceError);
  CHECK(rig.Probe("ab", 0, {1}) == on_gpu);
  CHECK(rig.Probe("ab", 0, {0}).PositionsIn(Tier::kGpu) == 0);
}

TEST_CASE("a sharded hit is a GPU hit only if each shard's own GPU has it") {
  CacheConfig config = CoreRig::Pages(8, 0);
  config.gpu = kPageSize * 2;
  config.gpu_pools = 2;
  CoreRig rig(config, {.tokens_per_segment = Tokens(1), .tensor_parallel = 2});
  for (const uint32_t shard : {0, 1}) rig.Publish("a", {.shard = shard});
  const LeaseId lease = rig.Acquire("a").lease;
  for (const GpuPoolId shard : {0, 1})
    Must(rig.StartLoad("a", lease, {.shard = shard, .site = CoreRig::OnGpu(shard)}));
  rig.Settle();
  CHECK(rig.Probe("a", 0, {0, 1}).PositionsIn(Tier::kGpu) == 1);
  CHECK(rig.Probe("a", 0, {1, 0}).PositionsIn(Tier::kGpu) == 0);
  CHECK(rig.Probe("a", 0, {0}).PositionsIn(Tier::kGpu) == 0);
}

TEST_CASE("a view waits for other views that fill RAM, until they have lain idle") {
  CoreRig rig(CoreRig::Pages(4, 16));
  for (const char* chain : {"ab", "cd", "ef"}) rig.Publish(chain);
  const auto view = [&](const char* chain) {
    const TransferId id = Must(rig.StartView(chain, rig.Acquire(chain).lease, {}));
    rig.Settle();
    return id;
  };
  const TransferId first = view("ab");
  view("cd");
  const TransferId third = view("ef");
  rig.Wait(std::chrono::seconds(1));
  REQUIRE_FALSE(rig.IsFinished(third));
  if (GENERATE(true, false)) {
    rig.cache().Cancel(first);
    rig.Settle();
    CHECK(rig.ResultOf<ViewReady>(third).value().end_position == 2);
  } else {
    rig.Wait(std::chrono::seconds(2));
    CHECK(rig.ResultOf<ViewReady>(third).value().result.shortfall == Shortfall::kNoRoom);
  }
}

TEST_CASE("a failed copy ends a load before that batch and stores nothing of a publish") {
  CacheConfig config = CoreRig::Pages(16, 0);
  config.copy_window = kPageSize;
  CoreRig rig(config);
  rig.copies_to_fail = 1;
  CHECK(rig.Publish("abcd") == std::vector(4, kAbandoned));
  rig.Publish("abcd");
  const TransferId load = Must(rig.StartLoad("abcd", rig.Acquire("abcd").lease, {}));
  rig.Step();
  rig.copies_to_fail = 1;
  rig.Settle();
  CHECK(rig.ResultOf<LoadFinished>(load).value().valid_length == 1);
  CHECK(rig.ResultOf<LoadFinished>(load).value().shortfall == Shortfall::kDeviceError);
}

TEST_CASE("a load goes in one batch only if it fits in half of RAM") {
  const uint64_t ram = GENERATE(12, 11);
  CoreRig rig(CoreRig::Pages(ram, 16));
  rig.Publish("abcdef");
  rig.Crash();
  rig.batches = 0;
  const TransferId load =
      Must(rig.StartLoad("abcdef", rig.Acquire("abcdef").lease, {.in_one_batch = true}));
  rig.Settle();
  CHECK(rig.ResultOf<LoadFinished>(load).value().valid_length == 6);
  CHECK((rig.batches == 1) == (ram == 12));
}

TEST_CASE("a view takes at most half of RAM and ends with its lease") {
  CoreRig rig(CoreRig::Pages(4, 16));
  rig.Publish("abcdef");
  const TransferId view = Must(rig.StartView("abcdef", rig.Acquire("abcdef").lease, {.from = 3}));
  rig.Settle();
  CHECK(rig.ResultOf<ViewReady>(view).value().end_position == 5);
  rig.Publish("uvwxyz");
  REQUIRE(rig.cache().IsOpenView(CoreRig::kWorker, view));
  rig.CheckView(view);
  rig.Wait(std::chrono::seconds(30));
  CHECK_FALSE(rig.cache().IsOpenView(CoreRig::kWorker, view));
}

}  // namespace
}  // namespace kvtier::daemon
