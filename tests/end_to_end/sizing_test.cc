// The estimates and the advice of a running daemon, and what a recording tells the simulator.
#include <sstream>

#include "bench/simulate/generators.h"
#include "tests/support/programs.h"
#include "tests/support/scrape.h"
#include "tests/support/test_worker.h"

namespace kvtier {
namespace {

using namespace std::chrono_literals;
using Catch::Contains;
using nlohmann::json;

json SizingOf(const TestDaemon& daemon) {
  return RunForJson({"kvtier", "status", "--runtime-dir", daemon.runtime_dir()})["sizing"];
}

double HitRateIn(const json& result) {
  return result["hit_tokens"].get<double>() / result["input_tokens"].get<double>();
}

TEST_CASE("a running daemon estimates the hit rates that simulate finds at other sizes") {
  TestDaemon daemon({"--ram", "2MiB", "--metrics", "127.0.0.1:0"});
  CHECK(SizingOf(daemon)["estimates"].empty());
  bench::Trace requests = bench::Generate("turns", 1, {}).trace;
  requests.resize(600);
  std::ostringstream text;
  bench::WriteTrace(requests, text);
  const std::string trace = daemon.dir / "trace.jsonl";
  WriteFile(trace, text.str());
  const json live = RunForJson({"kvtier-bench", "replay", trace, "--runtime-dir",
                                daemon.runtime_dir(), "--bytes-per-token", "8"});
  CHECK(daemon.Status().requested_tokens() == live["input_tokens"]);

  const json simulated =
      RunForJson({"kvtier-bench", "simulate", trace, "--bytes-per-token", "8", "--policy", "lru",
                  "--settle", "--ram", "1m,2m,4m,8m", "--ssd", "0"});
  CHECK(HitRateIn(simulated[3]) > HitRateIn(simulated[0]) + 0.2);
  const json sizing = SizingOf(daemon);
  REQUIRE(sizing["estimates"].size() == 4);
  for (size_t row = 0; row < 4; ++row) {
    CHECK(sizing["estimates"][row]["ram_bytes"] == simulated[row]["ram_bytes"]);
    CHECK(sizing["estimates"][row]["hit_rate"] == Approx(HitRateIn(simulated[row])).margin(0.03));
  }
  CHECK(sizing["estimates"][1]["hit_rate"] == Approx(HitRateIn(live)));
  CHECK(Scrape(daemon.Status()).Sum("estimated_hit_ratio", {"4", "any"}) ==
        Approx(sizing["estimates"][3]["hit_rate"].get<double>()));
  CHECK_THAT(sizing["advice"], Contains("More space would help"));
  CHECK_THAT(RunProgram({"kvtier", "status", "--runtime-dir", daemon.runtime_dir()}).out,
             Catch::EndsWith(sizing["advice"].get<std::string>() + "\n"));
}

TEST_CASE("workers whose namespaces have drifted apart are told to fix that") {
  TestDaemon daemon({"--ram", "8MiB"});
  NamespaceSpec drifted = TestWorker::Spec();
  drifted.key_dtype = "float8";
  TestWorker first(daemon.runtime_dir(), KiB(4), 1);
  TestWorker second(daemon.runtime_dir(), KiB(4), 1, drifted);
  first.Publish(ChainNamed(1, 1));
  for (int request = 0; request < 200; ++request)
    second.client.Acquire(second.space, ChainNamed(1, 1));
  CHECK_THAT(SizingOf(daemon)["advice"], Contains("100%") && Contains("another namespace"));
}

TEST_CASE("a recording gives simulate whole lengths and the model's costs") {
  TestDaemon daemon({"--ram", "1MiB"});
  const std::string trace = daemon.dir / "trace.jsonl";
  bench::Process recorder = StartProgram(
      {"kvtier", "record", trace, "--requests", "3", "--runtime-dir", daemon.runtime_dir()});
  REQUIRE(Eventually([&] { return recorder.err().starts_with("Recording"); }));
  TestWorker worker(daemon.runtime_dir(), KiB(32), 2);
  const KeyChain keys = ChainNamed(1, 2);
  worker.client.Acquire(worker.space, keys, {.tail = Tokens(5)});
  worker.Publish(keys);
  Must(worker.client.Report(worker.space, {.prefill_time = 100ms, .prefill_tokens = Tokens(100)}));
  worker.client.Acquire(worker.space, keys, {.tail = Tokens(7)});
  worker.client.Acquire(worker.space, KeyChain(), {.tail = Tokens(3)});
  REQUIRE(recorder.Wait() == 0);
  CHECK_THAT(ReadFile(trace), Contains("[0, 1, 2]") && Contains("[0, 1, 3]") && Contains("[4]"));

  std::vector<std::string> simulate = {"kvtier-bench", "simulate", trace,
                                       "--policy",     "lru",      "--settle"};
  const json result = RunForJson(simulate);
  CHECK(result["input_tokens"] == 37 + 39 + 3);
  CHECK(result["hit_tokens"] == 32);
  CHECK(result["models"][0]["bytes_per_token"] == 2048);
  CHECK(result["models"][0]["prefill_us"] == Approx(1000).epsilon(0.05));
  CHECK(result["suggested_bytes"] == KiB(64).count());
  const Ran ran = RunProgram(simulate);
  CHECK_THAT(ran.out, Contains("Suggested size: 64 KiB") && !Contains("assumed"));
  CHECK(ran.err.empty());
  simulate.insert(simulate.end(), {"--bytes-per-token", "512"});
  CHECK(RunForJson(simulate)["models"][0]["bytes_per_token"] == 512);
}

TEST_CASE("simulate and fleet say which costs they assume") {
  const bench::TempDir dir = Must(bench::TempDir::Create());
  const std::string trace = dir / "trace.jsonl";
  const std::string line = R"({"input_length": 512, "hash_ids": [1]})";
  WriteFile(trace, line + "\n" + line);
  const Ran ran = RunProgram({"kvtier-bench", GENERATE("simulate", "fleet"), trace});
  CHECK(ran.code == 0);
  CHECK_THAT(ran.err, Contains("--bytes-per-token") && Contains("--prefill-us"));
  CHECK_THAT(ran.out, Contains("128 KiB (assumed)") && !Contains("Suggested"));
  CheckRefused({"kvtier-bench", "fleet", trace, "--nodes", "12"}, 2, "--nodes-per-copy 8");
}

}  // namespace
}  // namespace kvtier
