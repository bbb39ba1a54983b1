// No call into the core does a long job at once, since the daemon's lock is held meanwhile.
#include "tests/support/checks.h"
#include "tests/support/core_rig.h"

namespace kvtier::daemon {
namespace {

struct LongJobRig : CoreRig {
  static constexpr size_t kChains = 64;
  static constexpr size_t kLength = 16;
  static constexpr size_t kSegments = kChains * kLength;

  static std::string Chain(size_t number) {
    return static_cast<char>('0' + number) + std::string(kLength - 1, 'x');
  }

  LongJobRig() : CoreRig(Pages(kSegments, kSegments)) {
    for (size_t number = 0; number < kChains; ++number) Publish(Chain(number));
  }
};

TEST_CASE_METHOD(LongJobRig, "a dead worker's leases end in steps") {
  for (size_t number = 0; number < kChains; ++number) Acquire(Chain(number));
  cache().DetachWorker(kWorker);
  CHECK(cache().Status().leases > kChains / 2);
  CHECK(cache().has_backlog());
  Settle();
  CHECK(cache().Status().leases == 0);
}

TEST_CASE_METHOD(LongJobRig, "a store shrinks in steps without waiting for the disk between them") {
  cache().StartResize(TransferId{1 << 20}, 0, Pages(0, kSegments - 200).stores[0],
                      Reclaim::kExcess);
  size_t steps = 0;
  do {
    const uint64_t before = StatusOf().segments;
    cache().TakeOrders();
    CHECK(before - StatusOf().segments <= 16);
    REQUIRE(++steps < kSegments);
  } while (cache().has_backlog());
  CHECK(StatusOf().segments == kSegments - 200);
}

TEST_CASE_METHOD(LongJobRig, "last uses are saved in steps") {
  for (size_t number = 0; number < kChains; ++number) Acquire(Chain(number));
  cache().BeginSavingUses();
  size_t saved = 0;
  while (cache().has_backlog()) {
    const size_t orders = cache().TakeOrders().size();
    CHECK(orders <= 32);
    saved += orders;
  }
  CHECK(saved == kSegments);
}

TEST_CASE_METHOD(LongJobRig, "a sweep removes a few segments in each step") {
  Sweep sweep{Chore::kRemoveIdle};
  for (bool more = true; more;) {
    const uint64_t before = sweep.segments;
    more = cache().Continue(sweep);
    CHECK(sweep.segments - before <= 16);
  }
  CHECK(sweep.segments == kSegments);
}

TEST_CASE("a long prompt is copied, written and read a few segments at a time") {
  constexpr size_t kLength = 32;
  constexpr size_t kShards = 8;
  CoreRig rig(CoreRig::Pages(4 * kLength * kShards, 2 * kLength * kShards),
              {.tokens_per_segment = Tokens(1), .tensor_parallel = kShards});
  const std::string chain(kLength, 'x');
  for (uint32_t shard = 0; shard < kShards; ++shard) rig.Publish(chain, {.shard = shard});
  CHECK(rig.batches >= kShards * kLength / kStartsInAStep);
  REQUIRE(rig.StatusOf().segments == kLength * kShards);

  rig.Crash();
  rig.Acquire(chain);
  CHECK(rig.cache().Status().used[Tier::kRam] == kPageSize * kStartsInAStep);
  rig.Settle();
  CHECK(rig.reads == kLength * kShards);
}

TEST_CASE("a small publish passes a large one that still lacks RAM") {
  CoreRig rig(CoreRig::Pages(8, 0));
  rig.pages_of = [](const std::string& key) { return key == "a" ? 7 : key == "c" ? 4 : 1; };
  rig.confirm = false;
  Must(rig.StartPublish("a", {}));
  const TransferId leaving = Must(rig.StartPublish("b", {}));
  Must(rig.StartPublish("c", {}));
  Must(rig.StartPublish("d", {}));
  rig.Settle();
  REQUIRE(rig.copies == 2);
  rig.cache().Cancel(leaving);
  for (int call = 0; call < 2; ++call) rig.Settle();
  CHECK(rig.copies == 3);
}

}  // namespace
}  // namespace kvtier::daemon
