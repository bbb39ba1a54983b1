// Why a request missed.
#include "base/namespace_fields.h"
#include "tests/support/checks.h"
#include "tests/support/core_rig.h"

namespace kvtier::daemon {
namespace {

TEST_CASE("a miss tells a prompt never seen from one that was evicted, and says when") {
  CoreRig rig(CoreRig::Pages(4, 0));
  CHECK(rig.Acquire("abc").miss == Miss{MissReason::kNeverSeen});
  rig.Publish("abc");
  rig.Publish("xyz");
  rig.Wait(std::chrono::seconds(90));
  const Acquired partial = rig.Acquire("abc", 0, "request");
  CHECK(partial.hit.length == 1);
  CHECK(partial.miss == Miss{MissReason::kEvicted, std::chrono::seconds(90)});
  CHECK(rig.Acquire("abc", 0, "request").miss == partial.miss);
  CHECK(rig.Acquire("xyz").miss == Miss());
  CHECK(rig.cache().counters().misses[MissReason::kEvicted] == 1);
}

TEST_CASE("a miss names a refused publish") {
  CoreRig rig(CoreRig::Pages(2, 0));
  REQUIRE(rig.Publish("abc").back() == Outcome::kNoRoom);
  CHECK(rig.Acquire("abc").miss.reason == MissReason::kNotAdmitted);
}

TEST_CASE("a miss names a clear, and forgets it once part of the position is back") {
  CoreRig rig(CoreRig::Pages(8, 0), {Tokens(1), {{}}, 2});
  rig.Publish("a");
  CHECK(rig.Acquire("a").miss.reason == MissReason::kIncomplete);
  rig.cache().Outdate([](const NamespaceRecord&) { return kOneClear; });
  for (Sweep sweep{Chore::kRemoveOutdated}; rig.cache().Continue(sweep);) {
  }
  CHECK(rig.Acquire("a").miss.reason == MissReason::kInvalidated);
  rig.Publish("a", {.shard = 1});
  CHECK(rig.Acquire("a").miss.reason == MissReason::kIncomplete);
}

TEST_CASE("a miss names a disk that is out of service") {
  CoreRig rig(CoreRig::Pages(2, 8));
  rig.Publish("a");
  rig.Crash();
  rig.cache().DetachStore(0, absl::UnavailableError("gone"));
  CHECK(rig.Acquire("a").miss.reason == MissReason::kUnavailable);
}

TEST_CASE("a miss says nothing of what another tenant has or had") {
  constexpr WorkerId kStranger{2};
  CoreRig rig(CoreRig::Pages(2, 0));
  rig.AttachAs(CoreRig::kWorker, "a");
  rig.AttachAs(kStranger, "b");
  for (const char* chain : {"x", "y", "z"}) rig.Publish(chain);
  for (const char* chain : {"x", "z"})
    CHECK(rig.Acquire(chain, 0, "", kStranger).miss == Miss{MissReason::kNeverSeen});
}

TEST_CASE("two namespaces' summaries give exactly the fields that differ") {
  const NamespaceSpec one{
      .model = "m", .engine = "e", .key_dtype = "float16", .extras = {{"same", "1"}, {"gone", ""}}};
  NamespaceSpec other = one;
  other.key_dtype = "bfloat16";
  other.rope = "yarn";
  other.layer_count = 3;
  other.extras = {{"same", "1"}, {std::string(300, 'n'), "v"}};
  CHECK(DifferingFields(SummarizeFields(one), SummarizeFields(other)) ==
        std::vector<std::string>{"extras", "extras.gone", "key_dtype", "layer_count", "rope"});
  CHECK(DifferingFields(SummarizeFields(one), SummarizeFields(one)).empty());
  CHECK(DifferingFields(SummarizeFields(one), "").empty());
}

}  // namespace
}  // namespace kvtier::daemon
