// The gate as a user runs it, on real daemons. A bad candidate is a wrapper around the real one.
#include <csignal>
#include <filesystem>

#include "absl/strings/str_replace.h"
#include "bench/gate/samples.h"
#include "bench/gate/verdict.h"
#include "tests/support/checks.h"
#include "tests/support/test_daemon.h"

namespace kvtier::bench::gate {
namespace {

using Catch::Contains;
namespace fs = std::filesystem;

constexpr const char* kDense = R"(
[[cells]]
name = "dense"
model = "qwen2.5-0.5b"
prefix_tokens = 64
expect = "ram"
)";

// The other geometries, with both kinds of restart.
constexpr const char* kOthers = R"(
[[cells]]
name = "mla"
model = "deepseek-v2-lite"
prefix_tokens = 64
order = "cycle"
warmup_requests = 2
restart = "crash"
concurrency = 3
expect = "ssd"
[[cells]]
name = "sliding"
model = "gemma-3-1b"
prefix_tokens = 640
suffix_tokens = 64
growth = "turns"
ram = "48MiB"
expect = "ram"
[[cells]]
name = "recurrent"
model = "qwen3.5-0.8b"
prefix_tokens = 64
suffix_tokens = 8
order = "cycle"
warmup_requests = 2
restart = "clean"
ram = "48MiB"
expect = "ssd"
[[cells]]
name = "on a GPU"
backend = "cuda"
model = "any"
required = false
expect = "ram"
)";

class Gate {
 public:
  explicit Gate(const std::string& cells, const std::string& candidate = "") {
    WriteFile(dir / "plan.toml", fmt::format(R"(primary = "ttft_p50"
repeats = 3
confidence = 0.999
engine_cpus = 0
[arms.cold]
repeats = 1
[arms.current]
settings = {{ policy = "lru" }}
[arms.candidate]
settings = {{ policy = "lru" }}
{}
[defaults]
segment_tokens = 64
requests = 8
output_tokens = 18
ram = "8MiB"
{})",
                                             candidate, cells));
  }

  // Writes the binary "planted" beside the plan.
  void Plant(const std::string& what) const {
    WriteFile(dir / "planted",
              fmt::format("#!/bin/sh\nASAN_OPTIONS=$ASAN_OPTIONS:verify_asan_link_order=0 PLANT={} "
                          "LD_PRELOAD='{}' exec '{}' \"$@\"\n",
                          what, ProgramPath("../test-gate/libkvtier_gate_plant.so"),
                          ProgramPath("kvtierd")));
    fs::permissions(dir / "planted", fs::perms::owner_all);
  }

  std::vector<std::string> Arguments(std::vector<std::string> more = {}) const {
    more.insert(more.begin(), {"kvtier-bench", "gate", dir / "plan.toml", "--out", dir / "out",
                               "--dir", scratch.path()});
    return more;
  }
  Ran Run(std::vector<std::string> more = {}) const {
    return RunProgram(Arguments(std::move(more)));
  }
  Samples ReadSamples() const { return Must(ParseSamples(ReadFile(dir / "out/samples.jsonl"))); }

  // Stores changed samples, and has the program judge them.
  Ran JudgeAgain(const Samples& samples, const std::string& name) const {
    std::string text = ToLine(samples.header);
    for (const CellRecord& cell : samples.cells) {
      text += ToLine(cell);
      for (const gate::Run& run : cell.runs) text += ToLine(run);
    }
    WriteFile(dir / (name + ".jsonl"), text);
    return RunProgram(
        {"kvtier-bench", "gate", "--from", dir / (name + ".jsonl"), "--out", dir / name});
  }

  const TempDir dir = Must(TempDir::Create());
  const TempDir scratch = Must(TempDir::Create());
};

void CheckCorrect(const Ran& ran) {
  for (const char* check : {"Samples", "Outputs", "Tiers", "Corruption", "Fallback"})
    CHECK_THAT(ran.out, Contains(fmt::format("| {} | pass |", check)));
}

// Takes the machine's noise out of real samples, and makes the candidate twice as fast.
Samples WithClearGain(Samples samples, const std::string& backend = "llama.cpp") {
  samples.header.plan_text = absl::StrReplaceAll(
      samples.header.plan_text, {{"[defaults]", "[defaults]\nbackend = '" + backend + "'"}});
  for (Run& run : samples.cells[0].runs) {
    for (Batch& batch : run.batches) {
      std::ranges::fill(batch.decode_us, 100);
      for (RequestSample& request : batch.requests)
        request.ttft_us = run.arm == Arm::kCandidate ? 500 : 1000;
    }
  }
  return samples;
}

TEST_CASE("the gate does not promote one of two equal arms") {
  const Gate gate(kDense);
  const Ran ran = gate.Run();
  CAPTURE(ran.err);
  CHECK((ran.code == 1 || ran.code == 3));
  CheckCorrect(ran);
  CHECK_THAT(ReadFile(gate.dir / "out/report.md"), Catch::StartsWith(ran.out));
  CHECK(fs::is_empty(gate.scratch.path()));
  CHECK_THAT(ReadFile(gate.dir / "out/samples.jsonl"), !Contains(gate.scratch.path()));

  // The stored samples give the same report again.
  const Ran again = gate.JudgeAgain(gate.ReadSamples(), "again");
  CHECK(again.code == ran.code);
  CHECK(again.out == ran.out);
  CHECK(ReadFile(gate.dir / "again/report.md") == ReadFile(gate.dir / "out/report.md"));

  // Only a measured gain was lacking, and an empty metric undoes that.
  CHECK(gate.JudgeAgain(WithClearGain(gate.ReadSamples(), "modelled"), "modelled").code == 3);
  Samples better = WithClearGain(gate.ReadSamples());
  CHECK(gate.JudgeAgain(better, "better").code == 0);
  better.cells[0].runs.back().batches.back().decode_us.clear();
  CHECK(gate.JudgeAgain(better, "empty").code == 3);

  const Ran refused = gate.Run();
  CHECK(refused.code == 2);
  CHECK_THAT(refused.err, Contains("never overwritten"));
  CHECK_THAT(ReadFile(gate.dir / "out/report.md"), Catch::StartsWith(ran.out));
}

TEST_CASE("the gate restores every geometry exactly and lists what cannot run") {
  const Ran ran = Gate(kOthers).Run({"--repeats", "1"});
  CAPTURE(ran.err);
  CHECK(ran.code == 3);
  CheckCorrect(ran);
  CHECK_THAT(ran.out, Contains("| on a GPU | no | there is no GPU") && Contains("in 3 of 4 cells"));
}

TEST_CASE("a cell replays a trace, and says what is wrong with one that it cannot") {
  const Gate gate(R"(
[[cells]]
name = "traced"
model = "qwen2.5-0.5b"
trace = "t.jsonl"
trace_block_tokens = 100
warmup_requests = 2
restart = "crash"
expect = "ssd"
)");
  const std::string request = "{\"input_length\": 450, \"hash_ids\": [1, 2, 3, 4]}\n";
  SECTION("a good one") {
    WriteFile(gate.dir / "t.jsonl", fmt::format("{0}{0}{0}{0}{0}{0}{0}{0}", request));
    CheckCorrect(gate.Run({"--repeats", "1"}));
    const Samples samples = gate.ReadSamples();
    const RequestSample& restarted =
        samples.cells[0].Find(Trial::kTimed, Arm::kCurrent)->batches.back().requests.front();
    CHECK(restarted.prompt_tokens == 4 * 64 + 32);
    CHECK(restarted.hit_tokens[Index(Tier::kSsd)] == 4 * 64);
  }
  SECTION("a missing one") {
    CHECK_THAT(gate.Run().out, Contains("| traced | yes | t.jsonl is missing; give its directory"));
  }
  SECTION("a short one") {
    WriteFile(gate.dir / "t.jsonl", request);
    CHECK_THAT(gate.Run().err, Contains("lower requests from 8"));
  }
  SECTION("one with other blocks") {
    WriteFile(gate.dir / "t.jsonl", "{\"input_length\": 450, \"hash_ids\": [1]}");
    CHECK_THAT(gate.Run().err, Contains("line 1") && Contains("set trace_block_tokens"));
  }
}

TEST_CASE("the gate serves 256 requests at once") {
  const Ran ran = Gate(R"(
[[cells]]
name = "many"
model = "qwen2.5-0.5b"
segment_tokens = 16
prefix_tokens = 16
suffix_tokens = 1
repetition = 1
requests = 257
warmup_requests = 1
concurrency = 256
output_tokens = 2
expect = "ram"
)")
                      .Run({"--repeats", "1"});
  CAPTURE(ran.err);
  CheckCorrect(ran);
}

TEST_CASE("a planted slowdown stops a promotion") {
  const Gate gate(kDense, "binary = 'planted'");
  gate.Plant("slow");
  const Ran ran = gate.Run();
  CAPTURE(ran.err);
  CHECK((ran.code == 1 || ran.code == 3));
  CheckCorrect(ran);
  CHECK_THAT(ran.out, !Contains("| TTFT p50 | pass |"));
  const Samples samples = gate.ReadSamples();
  for (const RequestSample& request :
       samples.cells[0].Find(Trial::kTimed, Arm::kCandidate)->batches.back().requests)
    CHECK(request.ttft_us >= 25'000);
  CHECK(Judge(samples).primary.cells[0].value > 1);
  CHECK(samples.header.binary_sha256.at("candidate") == HexSha256(ReadFile(gate.dir / "planted")));
}

TEST_CASE("a planted wrong byte rejects a candidate however fast it is") {
  const Gate gate(kDense, "binary = 'planted'");
  gate.Plant("wrong");
  const Ran ran = gate.Run();
  CAPTURE(ran.err);
  CHECK(ran.code == 1);
  CHECK_THAT(ran.out,
             Contains("| Outputs | fail | dense, candidate, repeat 1: the output of request"));
  CHECK(gate.JudgeAgain(WithClearGain(gate.ReadSamples()), "fast").code == 1);
}

TEST_CASE("a bad plan is refused before anything runs") {
  const auto [cells, candidate, words] = GENERATE(table<std::string, std::string, std::string>({
      {"", "", "cells must be given"},
      {kDense, "binary = 'absent'", "arm candidate: cannot open"},
      {kDense + std::string("[arms.disk-off]\nsettings = { policy = 'best' }"), "",
       "is not one of lru"},
      {kDense + std::string("ram = '900TiB'"), "", "of memory is available"},
      {kDense + std::string("ssd = '900TiB'"), "", "choose another --dir"},
  }));
  const Gate gate(cells, candidate);
  const Ran ran = gate.Run();
  CHECK(ran.code == 2);
  CHECK_THAT(ran.err, Contains(words));
  CHECK(!fs::exists(gate.dir / "out"));
}

TEST_CASE("an interrupted gate reports what it has and gives no verdict") {
  const Gate gate(kDense);
  Process process = StartProgram(gate.Arguments({"--repeats", "1000"}));
  while (!process.Poll() && process.err().find("repeat 1 of") == std::string::npos)
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  process.Signal(SIGINT);
  CHECK(process.Wait() == 3);
  CHECK_THAT(ReadFile(gate.dir / "out/report.md"), Contains("No verdict"));
  CHECK(fs::is_empty(gate.scratch.path()));
}

}  // namespace
}  // namespace kvtier::bench::gate
