// The rules, on made-up samples, so that no test depends on the machine's noise. Each starts from
// samples that promote, and changes one thing.
#include <random>

#include "bench/gate/report.h"
#include "bench/harness/statistics.h"
#include "tests/support/checks.h"

namespace kvtier::bench::gate {
namespace {

using Catch::Contains;

constexpr const char* kPlan = R"(primary = "ttft_mean"
name = "<b>bold</b> | *plan*"
repeats = 6
arms = { current = {}, candidate = {} }
defaults = { backend = "llama.cpp", model = "m", requests = 2, output_tokens = 51, expect = "ssd" }
cells = [{ name = "one" }, { name = "<script>" }, { name = "extra", required = false }]
)";

RequestSample RequestOf(Arm arm) {
  const uint64_t hit = arm == Arm::kCurrent || arm == Arm::kCandidate ? 1024 : 0;
  return {.prompt_tokens = 1056,
          .restored_tokens = hit,
          .hit_tokens = {0, 0, hit},
          .ttft_us = arm == Arm::kCandidate ? 80'000U : 100'000U,
          .tpot_us = 1000,
          .output = "same"};
}

Samples Promotable() {
  Samples samples{.header = {.plan_text = kPlan}, .plan = Must(ParsePlan(kPlan, "plan"))};
  for (const Cell& cell : samples.plan.cells) {
    CellRecord& record = samples.cells.emplace_back(CellRecord{.name = cell.name, .ssd_bytes = 1});
    if (!cell.required) {
      record.not_run = "there is no GPU";
      continue;
    }
    const Batch one{.requests = {RequestOf(Arm::kCandidate)}};
    record.runs = {{Trial::kCorruption, Arm::kCandidate, 0, {one, one}, {.damaged_segments = 1}},
                   {Trial::kFallback, Arm::kCandidate, 0, {one, one, one}, {.requests = 2}}};
    record.runs[1].batches[1].requests[0].fault = "gone";
    for (uint64_t repeat = 0; repeat < cell.repeats; ++repeat) {
      for (const Arm arm : kArms) {
        const uint64_t hits = 2 * RequestOf(arm).restored_tokens;
        const Batch timed{.requests = {RequestOf(arm), RequestOf(arm)},
                          .decode_us = std::vector<uint64_t>(100, 1000),
                          .wall_us = 1'000'000};
        record.runs.push_back(
            {Trial::kTimed,
             arm,
             repeat,
             {{}, timed},
             {.hit_tokens = {0, 0, hits}, .restored_tokens = hits, .ssd_read_bytes = hits}});
      }
    }
  }
  return samples;
}

Run& RunOf(Samples& samples, Arm arm, Trial trial = Trial::kTimed) {
  return const_cast<Run&>(*samples.cells[0].Find(trial, arm));
}

// Sets the candidate's times to `factor(cell, repeat)` of the other arms'.
template <typename Factor>
void SetCandidate(Samples& samples, bool decode, Factor factor) {
  for (size_t cell = 0; cell < samples.cells.size(); ++cell) {
    for (Run& run : samples.cells[cell].runs) {
      if (run.arm != Arm::kCandidate || run.trial != Trial::kTimed) continue;
      const double ratio = factor(cell, run.repeat);
      Batch& batch = run.batches.back();
      if (decode) std::fill_n(batch.decode_us.begin(), 2, std::llround(1000 * ratio));
      for (RequestSample& request : batch.requests) {
        if (!decode) request.ttft_us = std::llround(100'000 * ratio);
      }
    }
  }
}

// The verdict is `finding`, and a check with that finding says these words.
void CheckVerdict(const Samples& samples, Finding finding, const std::string& words) {
  const Verdict verdict = Judge(samples);
  std::string reasons;
  for (const Check& check : verdict.checks) {
    if (check.finding == finding) reasons += check.name + ": " + check.detail + "\n";
  }
  CHECK(verdict.finding == finding);
  CHECK_THAT(reasons, Contains(words));
}

TEST_CASE("intervals agree with the tables of Student's t") {
  CHECK(Estimate{0, 1, 2}.Margin(0.99) == Approx(9.925).epsilon(0.001));
  CHECK(Estimate{0, 1, 7}.Margin(0.9) == Approx(1.895).epsilon(0.001));
  CHECK(Estimate{0, 4, 1000}.Margin(0.95) == Approx(2 * 1.962).epsilon(0.001));
  const Estimate one = Estimate::OfMean({1, 2, 3, 6});
  CHECK(one.variance == Approx(14.0 / 3 / 4));
  const Estimate both = Estimate::Combined({one, Estimate::OfMean({2, 3, 4, 7})});
  CHECK(both.mean == 3.5);
  CHECK(both.variance == Approx(one.variance / 2));
  CHECK(both.degrees_of_freedom == Approx(6));
  CHECK(std::isnan(Estimate::OfMean({1}).Margin(0.9)));
}

TEST_CASE("the primary metric promotes only beyond the noise and the least gain") {
  const auto [ratio, noise, finding, words] = GENERATE(table<double, double, Finding, std::string>({
      {0.8, 1.02, Finding::kPass, "Better than current, at 0.800"},
      {0.8, 1.5, Finding::kNoVerdict, "Too noisy"},
      {0.99, 1.001, Finding::kFail, "No gain of 2%"},
      {1, 1.01, Finding::kFail, "No gain of 2%"},
      {0.978, 1.025, Finding::kNoVerdict, "Too noisy"},
      {1, 1.3, Finding::kNoVerdict, "Too noisy"},
      {1.2, 1.02, Finding::kFail, "worse than current"},
  }));
  Samples samples = Promotable();
  SetCandidate(samples, false, [mean = ratio, spread = noise](size_t, uint64_t repeat) {
    return repeat % 2 == 0 ? mean * spread : mean / spread;
  });
  CheckVerdict(samples, finding, words);
}

TEST_CASE("decode p99 must be known to lie within 5% of disk-off's") {
  const auto [ratio, noise, finding, words] = GENERATE(table<double, double, Finding, std::string>({
      {1.03, 1.01, Finding::kPass, "Within 1.05"},
      {1, 1.09, Finding::kNoVerdict, "Too noisy"},
      {1.03, 1.2, Finding::kNoVerdict, "perhaps worse than disk-off"},
      {1.08, 1.01, Finding::kFail, "worse than disk-off"},
      {1.12, 1.08, Finding::kFail, "Over 1.05"},
  }));
  Samples samples = Promotable();
  SetCandidate(samples, true, [mean = ratio, spread = noise](size_t, uint64_t repeat) {
    return repeat % 2 == 0 ? mean * spread : mean / spread;
  });
  CheckVerdict(samples, finding, words);
}

TEST_CASE("equal arms are not promoted by chance") {
  std::mt19937_64 random(1);
  std::lognormal_distribution<double> noise(0, GENERATE(0.02, 0.1));
  Samples samples = Promotable();
  int promoted = 0;
  for (int trial = 0; trial < 200; ++trial) {
    SetCandidate(samples, false, [&](size_t, uint64_t) { return noise(random); });
    promoted += Judge(samples).finding == Finding::kPass ? 1 : 0;
  }
  CHECK(promoted == 0);
}

TEST_CASE("one planted flaw stops a promotion") {
  Samples samples = Promotable();
  REQUIRE(Judge(samples).finding == Finding::kPass);
  Run& run = RunOf(samples, Arm::kCandidate);
  Run& corruption = RunOf(samples, Arm::kCandidate, Trial::kCorruption);
  Run& fallback = RunOf(samples, Arm::kCandidate, Trial::kFallback);

  SECTION("a slowdown in one cell, which the other outweighs") {
    SetCandidate(samples, false, [](size_t cell, uint64_t) { return cell == 0 ? 1.1 : 0.3; });
    CheckVerdict(samples, Finding::kFail, "one: worse than current");
  }
  SECTION("a likely slowdown in a noisy cell, which the other outweighs") {
    SetCandidate(samples, false, [](size_t cell, uint64_t repeat) {
      return cell == 0 ? 1 + 0.5 * (repeat % 2) : 0.3;
    });
    CheckVerdict(samples, Finding::kNoVerdict, "one: perhaps worse than current");
  }
  SECTION("a store that a kill has emptied") {
    fallback.batches[2].requests[0].restored_tokens = 0;
    CheckVerdict(samples, Finding::kNoVerdict, "nothing that was flushed came back");
  }
  SECTION("a wrong output, even where samples are missing too") {
    run.batches[1].requests[1].output = "other";
    samples.cells[1].runs.pop_back();
    CheckVerdict(samples, Finding::kFail, "the output of request 2 differs");
  }
  SECTION("an empty metric") {
    run.batches[1].decode_us.clear();
    CheckVerdict(samples, Finding::kNoVerdict, "Decode p99: one: it needs a value");
  }
  SECTION("a metric of zeros, which would look like a gain") {
    for (RequestSample& request : run.batches[1].requests) request.ttft_us = 0;
    CheckVerdict(samples, Finding::kNoVerdict, "Mean TTFT: one: it needs a value");
  }
  SECTION("a missing run") {
    samples.cells[0].runs.pop_back();
    CheckVerdict(samples, Finding::kNoVerdict, "candidate, repeat 6: samples are missing");
  }
  SECTION("too few repeats") {
    samples.plan.OverrideRepeats(2);
    CheckVerdict(samples, Finding::kNoVerdict, "3 repeats");
  }
  SECTION("a required cell that did not run") {
    samples.plan.cells[2].required = true;
    CheckVerdict(samples, Finding::kNoVerdict, "extra is required but did not run");
  }
  SECTION("no cell that ran") {
    for (Cell& cell : samples.plan.cells) cell.required = false;
    for (CellRecord& cell : samples.cells) cell.not_run = "there is no GPU";
    for (const Check& check : Judge(samples).checks) CHECK(check.finding == Finding::kNoVerdict);
  }
  SECTION("a candidate that died") {
    run.error = "the daemon ended";
    run.daemon_failed = true;
    CheckVerdict(samples, Finding::kFail, "the daemon ended");
  }
  SECTION("counters that disagree") {
    run.daemon.hit_tokens = {0, 2048, 0};
    CheckVerdict(samples, Finding::kFail, "the daemon 0/2048/0");
  }
  SECTION("another tier than the expected one") {
    samples.plan.cells[0].expect = Tier::kRam;
    CheckVerdict(samples, Finding::kNoVerdict, "expects hits in ram");
  }
  SECTION("damage that was served") {
    corruption.batches[1].requests[0].output = "other";
    CheckVerdict(samples, Finding::kFail, "Corruption: one");
  }
  SECTION("damage that was never met") {
    corruption.daemon.damaged_segments = 0;
    CheckVerdict(samples, Finding::kNoVerdict, "never met the damage");
  }
  SECTION("a kill that was never met") {
    fallback.batches[1].requests[0].fault.clear();
    CheckVerdict(samples, Finding::kNoVerdict, "no request met");
  }
  SECTION("no recovery from a kill") {
    fallback.batches[2].requests[0].fault = "gone";
    CheckVerdict(samples, Finding::kFail, "did not serve after its restart");
  }
}

TEST_CASE("modelled figures can stop a promotion, but cannot earn one") {
  Samples samples = Promotable();
  samples.plan.cells[1].backend = Backend::kModelled;

  SECTION("a measured gain promotes, and is all that is combined") {
    SetCandidate(samples, false, [](size_t cell, uint64_t) { return cell == 0 ? 0.8 : 0.1; });
    CheckVerdict(samples, Finding::kPass, "Better than current, at 0.800");
  }
  SECTION("a gain that only the modelled cell has") {
    SetCandidate(samples, false, [](size_t cell, uint64_t) { return cell == 0 ? 1 : 0.1; });
    CheckVerdict(samples, Finding::kFail, "No gain of 2%");
  }
  SECTION("a measured slowdown of decoding, which the modelled cell would outweigh") {
    SetCandidate(samples, true, [](size_t cell, uint64_t repeat) {
      return cell == 0 ? 1.01 + 0.07 * (repeat % 2) : 1;
    });
    CheckVerdict(samples, Finding::kNoVerdict, "Decode p99: Too noisy");
  }
  SECTION("a modelled loss") {
    SetCandidate(samples, false, [](size_t cell, uint64_t) { return cell == 0 ? 0.5 : 1.1; });
    CheckVerdict(samples, Finding::kFail, "(modelled): worse than current");
  }
  SECTION("gains in cells that are all modelled") {
    samples.plan.cells[0].backend = Backend::kModelled;
    CheckVerdict(samples, Finding::kNoVerdict, "modelled figures cannot promote");
    CHECK_THAT(Summary(samples, Judge(samples)), !Contains("| Combined |"));
  }
  SECTION("a measured cell that is optional and did not run") {
    samples.plan.cells[0].required = false;
    samples.cells[0].not_run = "its model is missing";
    CheckVerdict(samples, Finding::kNoVerdict, "modelled figures cannot promote");
  }
}

TEST_CASE("the report says of each figure whether it was measured or modelled") {
  Samples samples = Promotable();
  samples.plan.cells[1].backend = Backend::kModelled;
  CHECK_THAT(Summary(samples, Judge(samples)), Contains("| one | llama.cpp | measured |") &&
                                                   Contains("| modelled | modelled |") &&
                                                   Contains("| Combined |  | measured |"));
  const std::string details = CellDetails(samples);
  const size_t second = details.find("(modelled)");
  REQUIRE(second != std::string::npos);
  CHECK_THAT(details.substr(0, second),
             Contains("| Mean TTFT, ms | measured |") && !Contains("modelled"));
  CHECK_THAT(details.substr(second), Contains("| Mean TTFT, ms | modelled |") &&
                                         Contains("| Engine: prefill, ms | modelled |") &&
                                         Contains("| Read from the SSD, MiB | measured |"));
}

TEST_CASE("a higher rate is the better one") {
  Samples samples = Promotable();
  samples.plan.primary =
      Must(ParsePlan("primary = 'goodput'\n#" + std::string(kPlan), "plan")).primary;
  for (CellRecord& cell : samples.cells) {
    for (Run& run : cell.runs) run.batches.back().wall_us /= run.arm == Arm::kCandidate ? 2 : 1;
  }
  CheckVerdict(samples, Finding::kPass, "Goodput: Better than current, at 0.500");
}

TEST_CASE("samples come back from their file, unless a run is there twice") {
  const Samples samples = Promotable();
  std::string text = ToLine(samples.header);
  for (const CellRecord& cell : samples.cells) {
    text += ToLine(cell);
    for (const Run& run : cell.runs) text += ToLine(run);
  }
  CheckVerdict(Must(ParseSamples(text)), Finding::kPass, "48 complete runs in 2 of 3 cells");
  const std::string cut = text.substr(0, text.size() - ToLine(samples.cells.back()).size());
  CheckVerdict(Must(ParseSamples(cut)), Finding::kNoVerdict, "The samples end before extra");
  const std::string run = ToLine(samples.cells[0].runs[0]);
  CHECK_THAT(ParseSamples(text + run + run).status(), IsError(Code::kInvalidArgument, "twice"));
  CHECK_THAT(ParseSamples(text + run.substr(0, 40)).status(),
             IsError(Code::kInvalidArgument, "line 57"));
}

TEST_CASE("the report gives every cell's metrics, and names in a plan stay text") {
  const Samples samples = Promotable();
  CHECK_THAT(CellDetails(samples), Contains("| Mean TTFT, ms |") &&
                                       Contains("Outputs of every arm") && !Contains("nan") &&
                                       Contains(R"(\<script\>)"));
  CHECK_THAT(Summary(samples, Judge(samples)),
             Contains(R"(# Promoted: \<b\>bold\</b\> \| \*plan\*)") &&
                 Contains("| extra | no | there is no GPU |"));
}

}  // namespace
}  // namespace kvtier::bench::gate
