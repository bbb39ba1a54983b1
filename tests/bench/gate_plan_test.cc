#include <set>

#include "absl/strings/str_replace.h"
#include "bench/gate/geometry.h"
#include "bench/gate/machine.h"
#include "bench/gate/metrics.h"
#include "bench/gate/runs.h"
#include "tests/support/checks.h"

namespace kvtier::bench::gate {
namespace {

constexpr const char* kPlan = R"(primary = "ttft_p50"
[arms.current]
settings = { policy = "lru", io_uring = false, drain_seconds = 5 }
[arms.candidate]
binary = "new/kvtierd"
[defaults]
model = "gemma-3-1b"
requests = 40
[[cells]]
name = "a"
expect = "ram"
[[cells]]
name = "b"
requests = 50
expect = "ssd"
)";

TEST_CASE("a plan reads the same with a byte-order mark and CRLF") {
  const std::string windows = "\xef\xbb\xbf" + absl::StrReplaceAll(kPlan, {{"\n", "\r\n"}});
  const Plan plan = Must(ParsePlan(GENERATE_COPY(std::string(kPlan), windows), "p.toml"));
  CHECK(plan.primary->name == "ttft_p50");
  const std::vector<std::string> flags = {"--drain-seconds=5", "--io-uring=off", "--policy=lru"};
  CHECK(plan.arms[Arm::kCurrent].flags == flags);
  CHECK(plan.arms[Arm::kDiskOff].flags == flags);
  CHECK(plan.arms[Arm::kCandidate].binary == "new/kvtierd");
  REQUIRE(plan.cells.size() == 2);
  CHECK(plan.cells[0].workload.requests == 40);
  CHECK(plan.cells[1].workload.requests == 50);
  CHECK(plan.cells[1].model == "gemma-3-1b");
  CHECK(plan.cells[1].expect == Tier::kSsd);
}

TEST_CASE("a bad plan is refused with its line and the remedy") {
  const auto [from, to, words] = GENERATE(table<std::string, std::string, std::string>({
      {"ttft_p50", "ssd_written_bytes", "p.toml:1: primary is ssd_written_bytes, but a footprint"},
      {"ttft_p50", "speed", "must be one of ttft_mean"},
      {"ttft_p50", "ttft_p99", ":8: requests leaves 40 to time, but ttft_p99 needs 100"},
      {"[arms.candidate]", "[arms.new]", "candidate is missing"},
      {"policy =", "ram =", ":3: an arm cannot set ram"},
      {"gemma-3-1b", "gemma", ":7: model is \"gemma\"; it must be one of qwen2.5-0.5b"},
      {"requests = 40", "request = 40", ":8: \"request\" has no meaning here"},
      {"requests = 50", "requests = \"50\"", ":14: requests must be a whole number"},
      {"requests = 50", "requests = -1", ":14: requests must be a whole number"},
      {"requests = 50", "requests = 2.5", ":14: requests must be a whole number"},
      {"requests = 50", "requests = ", "p.toml:14:"},
      {"requests = 50", "concurrency = 257", "from 1 to 256"},
      {"requests = 50", "concurrency = 41", "more than the 40 timed requests"},
      {"requests = 50", "repetition = nan", "from 0 to 1"},
      {"requests = 50", "repeats = 2", "from 3 to 1000"},
      {"requests = 50", "ram = 256", "a size in quotes"},
      {"requests = 50", "ssd = \"1GiB\"\npressure = 2", "keep one of them"},
      {"requests = 50", "restart = \"crash\"", "set warmup_requests"},
      {"requests = 50", "output_tokens = 2", "40 decode events a run; a p99 needs 100"},
      {"requests = 50", "prefix_tokens = 100", "at least one segment of 256"},
      {"requests = 50", "dtype = \"float16\"", "\"dtype\" has no meaning here"},
      {"requests = 50", "backend = 'llama.cpp'\nkv_type = 'f8'", "one of f16, q8_0, q4_0"},
      {"requests = 50", "trace = 't'\ngrowth = 'turns'", "\"growth\" has no meaning here"},
      {"name = \"b\"", "name = \"a\"", "is taken"},
      {"name = \"b\"", "name = \"b\\nc\"", "one line of text"},
      {"expect = \"ssd\"", "", ":12: expect is missing"},
  }));
  CAPTURE(to);
  CHECK_THAT(ParsePlan(absl::StrReplaceAll(kPlan, {{from, to}}), "p.toml").status(),
             IsError(Code::kInvalidArgument, words));
}

TEST_CASE("the plans that ship are valid") {
  const std::string name =
      GENERATE("benefit.toml", "codec.toml", "codec-bfloat16.toml", "cuda.toml");
  const Plan plan =
      Must(ParsePlan(Must(ReadWholeFile(KVTIER_SOURCE_DIR "/bench/plans/" + name)), name));
  CHECK(plan.arms[Arm::kCandidate].flags != plan.arms[Arm::kCurrent].flags);
}

TEST_CASE("a workload follows its seed, its repetition rate and its growth pattern") {
  WorkloadSpec spec{.growth = GENERATE(Growth::kFixed, Growth::kTurns, Growth::kBranches),
                    .order = GENERATE(Order::kRandom, Order::kCycle),
                    .repetition = 0.9,
                    .requests = 200};
  const Workload workload = Generate(spec);
  std::set<uint32_t> prefixes;
  size_t longest = 0;
  for (const Prompt& prompt : workload) {
    prefixes.insert(prompt.front().seed);
    longest = std::max(longest, prompt.size());
    CHECK(LengthOf(prompt) == spec.prefix + spec.suffix * (prompt.size() - 1));
  }
  CHECK(workload.size() == 200);
  CHECK(prefixes.size() == 20);
  CHECK((longest == 2) == (spec.growth == Growth::kFixed));
  CHECK(longest <= kMostTurns + 1);
  if (spec.growth == Growth::kFixed)
    CHECK(DistinctTokens(workload, Tokens(256)) == spec.prefix * 20);
  CHECK(ToJson(Generate(spec)) == ToJson(workload));
  ++spec.seed;
  CHECK(ToJson(Generate(spec)) != ToJson(workload));
}

TEST_CASE("a scaled trace shares the segments that its requests share, and no others") {
  const Trace trace = {{Tokens(600), {9}},  // Too short for the fault checks.
                       {Tokens(2048 + 256), {1, 2, 3, 4}},
                       {Tokens(1536), {1, 2, 5}},
                       {Tokens(1024 + 511), {6, 2}},  // Here an id stands for its block alone.
                       {Tokens(3), {}}};
  const Tokens segment(16);
  const Workload workload = Must(Scale(trace, {.requests = 4}, segment));
  std::vector<uint64_t> lengths;
  for (const Prompt& prompt : workload) lengths.push_back(LengthOf(prompt).count());
  CHECK(lengths == std::vector<uint64_t>{64 + 8, 48 + 1, 32 + 15, 1});
  CHECK(DistinctTokens(workload, segment) == segment * 7);
  CHECK(Must(Scale(trace, {.requests = 2}, segment)).size() == 2);
  const Trace longer = {{Tokens(4096), {1, 2, 3, 4, 5, 6, 7, 8}}, {Tokens(2560), {1, 2, 9, 4, 5}}};
  const Workload grouped = Must(Scale(longer, {.requests = 2, .blocks_per_segment = 2}, segment));
  CHECK(LengthOf(grouped[1]) == Tokens(32 + 8));
  CHECK(DistinctTokens(grouped, segment) == segment * 5);
  CHECK_THAT(Scale(trace, {.requests = 5}, segment).status(),
             IsError(Code::kInvalidArgument, "the trace has 4 requests"));
}

TEST_CASE("an engine keeps windows and snapshots only where a prompt can resume") {
  const Prompt prompt = {{1, Tokens(1100)}, {2, Tokens(10)}, {3, Tokens(900)}};
  const Tokens segment(256);
  using Positions = std::vector<uint32_t>;
  const std::vector<LayerGroup>& sliding = FindGeometry("gemma-3-1b")->groups;
  CHECK(sliding[0].KeptPositions(prompt, segment) == Positions{0, 1, 2, 3, 4, 5, 6});
  CHECK(sliding[1].KeptPositions(prompt, segment) == Positions{2, 3, 5, 6});
  CHECK(FindGeometry("qwen3.5-0.8b")->groups[1].KeptPositions(prompt, segment) == Positions{3, 6});
  CHECK(FindGeometry("llama-3.1-8b")->groups[0].SegmentSize(Tokens(1)) == KiB(128));
}

TEST_CASE("of any two arms, each goes first in half of the repeats") {
  for (const Arm one : kArms) {
    for (const Arm other : kArms) {
      int first = 0;
      for (uint64_t repeat = 0; repeat < 6; ++repeat) {
        const std::array order = OrderOf(repeat);
        first += std::ranges::find(order, one) < std::ranges::find(order, other) ? 1 : 0;
      }
      CHECK(first == (one == other ? 0 : 3));
    }
  }
}

}  // namespace
}  // namespace kvtier::bench::gate
