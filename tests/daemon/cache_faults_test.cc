// The core with an SSD that fails, hangs or fills, an index that lies, and workers that sit idle.
#include "tests/support/checks.h"
#include "tests/support/core_rig.h"

namespace kvtier::daemon {
namespace {

using namespace std::chrono_literals;

void Pass(CoreRig& rig, int seconds) {
  while (seconds-- > 0) {
    rig.Wait(1s);
    rig.Settle();
  }
}

TEST_CASE("an SSD that keeps failing is taken out of service and tried again later") {
  CoreRig rig(CoreRig::Pages(8, 16));
  rig.Publish("aa");
  rig.Publish("b");
  rig.Crash();
  rig.reads_to_fail = SIZE_MAX;
  for (int i = 0; i < 3; ++i) CHECK(rig.Restore("b").shortfall == Shortfall::kReadError);
  CHECK(rig.StatusOf().condition == SsdCondition::kOutOfService);
  CHECK_THAT(rig.StatusOf().reason, IsError(Code::kUnavailable, "reads keep failing", "injected"));

  const size_t io = rig.reads + rig.writes;
  CHECK(rig.Probe("aa").length == 0);
  CHECK(rig.Publish("aaa") == std::vector(3, Outcome::kStored));
  CHECK(rig.Restore("aaa").valid_length == 3);
  Pass(rig, 30);
  CHECK(rig.reads + rig.writes == io);
  CHECK(rig.probes == 4);

  rig.reads_to_fail = 0;
  Pass(rig, 2);
  CHECK(rig.StatusOf().condition == SsdCondition::kInService);
  CHECK(rig.Restore("b").valid_length == 1);
  CHECK(rig.Indexed().contains("aaa"));
}

TEST_CASE("a hung SSD ends the loads and flushes that wait for it and comes back when it answers") {
  CoreRig rig(CoreRig::Pages(8, 16));
  rig.Publish("a");
  rig.Crash();
  const TransferId load = Must(rig.StartLoad("a", rig.Acquire("a").lease, {}));
  rig.Wait(1h);
  CHECK(rig.StatusOf().condition == SsdCondition::kInService);  // The daemon was stopped.
  for (int second = 0; second < 19; ++second) rig.Wait(1s);
  CHECK_THAT(rig.StatusOf().reason, IsError(Code::kUnavailable, "no read has finished for 20 s"));
  CHECK(rig.ResultOf<LoadFinished>(load).value().shortfall == Shortfall::kReadError);
  for (int second = 0; second < 100; ++second) rig.Wait(1s);
  CHECK(rig.StatusOf().condition == SsdCondition::kOutOfService);
  rig.Publish("b");
  CHECK_THAT(rig.ResultOf<FlushFinished>(rig.StartFlush()).value().status,
             IsError(Code::kUnavailable, "no read"));
  Pass(rig, 2);
  CHECK(rig.StatusOf().condition == SsdCondition::kInService);
}

TEST_CASE("reads that hang leave half of RAM to serve") {
  CoreRig rig(CoreRig::Pages(8, 64));
  for (const char* chain : {"aaa", "bbb", "ccc", "ddd"}) rig.Publish(chain);
  rig.Crash();
  for (const char* chain : {"aaa", "bbb", "ccc", "ddd"})
    Must(rig.StartLoad(chain, rig.Acquire(chain).lease, {}));
  CHECK(rig.cache().Status().used[Tier::kRam] == kPageSize * 4);
}

TEST_CASE("a resize whose commit finds the disk full fails and is finished later") {
  CoreRig rig(CoreRig::Pages(4, 16));
  rig.Publish("aaaaaaaaaaaa");
  rig.commits_to_fail = 1;
  const TransferId resize = rig.StartResize(CoreRig::Pages(4, 8).stores[0], false);
  rig.Settle();
  CHECK_THAT(rig.ResultOf<FlushFinished>(resize).value().status,
             IsError(Code::kInternal, "injected"));
  Pass(rig, 2);
  CHECK(rig.StatusOf().excess == Bytes(0));
  CHECK(rig.Indexed().size() == 8);
  // RAM alone has the last four, and one of them must make way for the reads.
  CHECK(rig.Restore("aaaaaaaaaaaa").valid_length == 11);
}

TEST_CASE("at the reserve the SSD serves reads and takes no writes until there is room") {
  CoreRig rig(CoreRig::Pages(4, 16));
  rig.Publish("a");
  rig.Crash();
  rig.cache().SetReserve(0, absl::ResourceExhaustedError("nearly full"));
  for (const char* chain : {"b", "c", "d", "e", "f"})
    CHECK(rig.Publish(chain) == std::vector{Outcome::kStored});
  CHECK(rig.StatusOf().condition == SsdCondition::kReadOnly);
  CHECK(rig.Restore("a").valid_length == 1);
  CHECK(rig.Indexed().size() == 1);
  rig.cache().SetReserve(0, absl::OkStatus());
  rig.Settle();
  CHECK(rig.Indexed().size() == 4);
}

TEST_CASE("a row with a wrong parent or size is corrected by the next publish") {
  CoreRig rig(CoreRig::Pages(8, 16));
  rig.Publish("abc");
  size_t stored = 0;
  SECTION("parent") { rig.RowOf("ab").parent[5] ^= 1; }
  SECTION("size") {
    rig.RowOf("ab").size -= Bytes(8);
    stored = 1;
  }
  rig.Crash();
  CHECK(static_cast<size_t>(std::ranges::count(rig.Publish("abc"), Outcome::kStored)) == stored);
  CHECK(rig.Restore("abc").valid_length == 3);
  CHECK(rig.RowOf("ab").parent == rig.RowOf("a").key);
}

TEST_CASE("idle leases give way to another worker only beyond half of RAM and oldest first") {
  constexpr WorkerId kOther{2};
  CoreRig rig(CoreRig::Pages(8, 0));
  rig.Attach(kOther);
  std::vector<LeaseId> leases;
  for (const char* chain : {"aaaa", "bbbb"}) {
    rig.Publish(chain);
    leases.push_back(rig.Acquire(chain).lease);
    rig.Wait(100ms);
  }
  CHECK(rig.Publish("c", {.worker = kOther}) == std::vector{Outcome::kNoRoom});
  rig.Wait(3s);
  CHECK(rig.Publish("c") == std::vector{Outcome::kNoRoom});
  CHECK(std::ranges::count(rig.Publish("cccccc", {.worker = kOther}), Outcome::kStored) == 4);
  CHECK_FALSE(rig.cache().Release(CoreRig::kWorker, leases[0]));
  CHECK(rig.cache().Release(CoreRig::kWorker, leases[1]));
}

TEST_CASE("an unconfirmed publish ends only once it is idle and another worker lacks RAM") {
  constexpr WorkerId kOther{2};
  CoreRig rig(CoreRig::Pages(8, 0));
  rig.Attach(kOther);
  rig.confirm = false;
  const TransferId first = Must(rig.StartPublish("aaaa", {}));
  rig.Settle();
  rig.Wait(1s);
  const TransferId second = Must(rig.StartPublish("bbbb", {}));
  const TransferId waiting = Must(rig.StartPublish("cccc", {.worker = kOther}));
  rig.Settle();
  CHECK_FALSE(rig.IsFinished(first));

  Pass(rig, 1);
  const std::vector abandoned(4, Outcome::kAbandoned);
  CHECK(rig.ResultOf<PublishFinished>(first).value().outcomes == abandoned);
  rig.cache().Confirm(waiting);
  CHECK(rig.ResultOf<PublishFinished>(waiting).value().outcomes ==
        std::vector(4, Outcome::kStored));
  Pass(rig, 3);
  CHECK_FALSE(rig.IsFinished(second));

  rig.Acquire("cccc", 0, "", kOther);
  Must(rig.StartPublish("dddd", {.worker = kOther}));
  CHECK(rig.ResultOf<PublishFinished>(second).value().outcomes == abandoned);
}

}  // namespace
}  // namespace kvtier::daemon
