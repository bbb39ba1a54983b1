// What the core keeps, evicts and refuses.
#include "tests/support/checks.h"
#include "tests/support/core_rig.h"

namespace kvtier::daemon {
namespace {

using enum Outcome;
using Indexed = std::map<std::string, std::string>;

TEST_CASE("a shared prefix is stored and charged once") {
  CoreRig rig(CoreRig::Pages(16, 16));
  rig.Publish("abc");
  CHECK(rig.Publish("abd") == std::vector{kDuplicate, kDuplicate, kStored});
  CHECK(rig.copies == 4);
  CHECK(rig.writes == 4);
  CHECK(rig.cache().Status().used[Tier::kRam] == kPageSize * 4);
}

TEST_CASE("a chain that is too long keeps its head") {
  SECTION("in RAM alone") {
    CoreRig rig(CoreRig::Pages(3, 0));
    CHECK(rig.Publish("abcde") == std::vector{kStored, kStored, kStored, kNoRoom, kNoRoom});
    CHECK(rig.Probe("abcde").length == 3);
  }
  SECTION("on the SSD") {
    CoreRig rig(CoreRig::Pages(8, 3));
    rig.Publish("abcde");
    CHECK(rig.Indexed() == Indexed{{"a", ""}, {"ab", "a"}, {"abc", "ab"}});
  }
}

TEST_CASE("a prefix larger than RAM is published and restored through it") {
  CoreRig rig(CoreRig::Pages(4, 32));
  const std::string chain(20, 'a');
  CHECK(rig.Publish(chain) == std::vector(20, kStored));
  CHECK(rig.Restore(chain).valid_length == 20);
  CHECK(rig.Probe(chain).tiers.front().tier == Tier::kRam);
}

TEST_CASE("a probe does not refresh a segment but an acquire does") {
  CoreRig rig(CoreRig::Pages(2, 0));
  rig.Publish("a");
  rig.Publish("b");
  const bool acquire = GENERATE(false, true);
  if (acquire) {
    rig.Restore("a");
  } else {
    rig.Probe("a");
  }
  rig.Publish("c");
  CHECK(rig.Probe("a").length == (acquire ? 1 : 0));
  CHECK(rig.cache().Status().counters.requests == (acquire ? 1 : 0));
}

TEST_CASE("a segment without a parent is linked when a later call reveals it") {
  CoreRig rig(CoreRig::Pages(3, 8));
  rig.Publish("abc", {.to = 2});
  rig.Publish("abc", {.from = 2, .chain_from = 2});
  CHECK(rig.Indexed().at("abc").empty());
  CHECK(rig.Restore("abc").valid_length == 3);
  CHECK(rig.Indexed().at("abc") == "ab");
}

TEST_CASE("a conflicting parent or a cycle is refused and changes nothing") {
  CoreRig rig(CoreRig::Pages(16, 0));
  uint64_t next_id = 100;
  const auto publish = [&](const std::string& keys) {
    return rig.cache().StartPublish({TransferId{++next_id},
                                     CoreRig::kWorker,
                                     {{}, {keys, 1}},
                                     0,
                                     {{0, 0, kPageSize}},
                                     Time::max()});
  };
  Must(publish("abc"));
  CHECK_THAT(publish("xc"),
             IsError(Code::kInvalidArgument, "chain.keys", "position 1", "conflicting parent"));
  CHECK_THAT(publish("cxa"), IsError(Code::kInvalidArgument, "position 2", "cycle"));
  CHECK_THAT(publish("xyx"), IsError(Code::kInvalidArgument, "position 2", "cycle"));
  CHECK_THAT(publish("xyzy"), IsError(Code::kInvalidArgument, "position 3", "cycle"));
  CHECK(rig.cache().Status().entries == 3);
  CHECK(rig.cache().Status().holds == 1);
  Must(publish("xab"));
}

TEST_CASE("window payloads leave from anywhere and full attention only from the tip") {
  CoreRig rig(CoreRig::Pages(6, 0), {Tokens(1), {{}, {HitRule::kTrailingWindow, 1}}});
  rig.Publish("abc", {.group = 0});
  rig.Publish("abc", {.group = 1});
  rig.cache().Release(CoreRig::kWorker, rig.Acquire("abc").lease);
  rig.Publish("xy");
  CHECK(rig.Probe("abc").length == 3);
  CHECK(rig.Probe("ab").length == 0);
}

TEST_CASE("a lease protects its segments until it is released or expires or its worker goes") {
  CoreRig rig(CoreRig::Pages(2, 0));
  rig.Publish("ab");
  const LeaseId lease = rig.Acquire("ab").lease;
  CHECK(rig.Publish("x") == std::vector{kNoRoom});
  SECTION("released") { CHECK(rig.cache().Release(CoreRig::kWorker, lease)); }
  SECTION("expired") {
    rig.Wait(std::chrono::seconds(30));
    CHECK(rig.cache().counters().lost_tokens == Tokens(2));
  }
  SECTION("detached") {
    rig.cache().DetachWorker(CoreRig::kWorker);
    rig.Attach(CoreRig::kWorker);
  }
  CHECK_FALSE(rig.cache().Release(CoreRig::kWorker, lease));
  CHECK(rig.Publish("x") == std::vector{kStored});
}

TEST_CASE("another worker can load by a lease but cannot end it") {
  CoreRig rig(CoreRig::Pages(4, 0));
  rig.Publish("ab");
  const LeaseId lease = rig.Acquire("ab").lease;
  const TransferId load = Must(rig.StartLoad("ab", lease, {.worker = WorkerId{2}}));
  rig.Settle();
  CHECK(rig.ResultOf<LoadFinished>(load).value().valid_length == 2);
  Must(rig.StartView("ab", lease, {.worker = WorkerId{2}}));
  CHECK(rig.cache().Release(WorkerId{2}, lease));
  Must(rig.StartView("ab", lease, {.worker = WorkerId{2}}));
  rig.cache().DetachWorker(WorkerId{2});
  CHECK_FALSE(rig.cache().Release(WorkerId{3}, lease));
  CHECK(rig.cache().Status().leases == 1);
}

TEST_CASE("a request counts once however often it asks") {
  CoreRig rig(CoreRig::Pages(8, 0));
  CHECK(rig.Acquire("abc", 0, "request").lease == LeaseId{});
  rig.Publish("abc");
  const Acquired first = rig.Acquire("abc", 0, "request");
  rig.Wait(std::chrono::seconds(20));
  CHECK(rig.Acquire("abc", 0, "request").lease == first.lease);
  rig.Wait(std::chrono::seconds(20));
  CHECK(rig.cache().Status().leases == 1);
  CHECK(rig.Acquire("abc", 1, "request").hit == Hit{3, {{Tier::kRam, 2}}});
  CHECK(rig.cache().Status().leases == 1);
  CHECK(rig.cache().Status().counters.requests == 1);
}

TEST_CASE("the number of segments and nodes is capped") {
  CacheConfig config = CoreRig::Pages(64, 64);
  config.max_entries = 8;
  CoreRig rig(config);
  for (char first = 'a'; first <= 'z'; ++first) {
    CHECK(rig.Publish(first + std::string("bc")) == std::vector(3, kStored));
    CHECK(rig.cache().Status().entries <= 8);
  }
  CHECK(rig.Publish("ABCDEFGHIJ") == std::vector{kStored, kStored, kStored, kStored, kNoRoom,
                                                 kNoRoom, kNoRoom, kNoRoom, kNoRoom, kNoRoom});
  CHECK(rig.Probe("zbc").length == 3);
}

}  // namespace
}  // namespace kvtier::daemon
