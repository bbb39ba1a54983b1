// The benefit policy in a running daemon, and the tools around it.
#include <csignal>
#include <sstream>

#include "absl/strings/escaping.h"
#include "bench/simulate/generators.h"
#include "tests/support/checks.h"
#include "tests/support/programs.h"
#include "tests/support/scrape.h"
#include "tests/support/test_worker.h"

namespace kvtier {
namespace {

using namespace std::chrono_literals;
using Catch::Contains;
using nlohmann::json;

TEST_CASE("a live replay agrees with the simulation when given the trace's clock and fixed costs") {
  const std::string policy = GENERATE("lru", "benefit");
  TestDaemon daemon({"--ram", "1MiB", "--ssd", "8MiB", "--policy", policy, "--reproducible"});
  std::ostringstream text;
  bench::WriteTrace(bench::Generate("twice", 1, {}).trace, text);
  const std::string trace = daemon.dir / "trace.jsonl";
  WriteFile(trace, text.str());
  const json live =
      RunForJson({"kvtier-bench", "replay", trace, "--runtime-dir", daemon.runtime_dir(),
                  "--bytes-per-token", "64", "--settle", "--requests", "400"});
  const json simulated = RunForJson({"kvtier-bench", "simulate", trace, "--ram", "1MiB", "--ssd",
                                     "8MiB", "--policy", policy, "--bytes-per-token", "64",
                                     "--settle", "--reproducible", "--requests", "400"});
  CHECK(live["hit_tokens_by_tier"]["ssd"] > 0);
  for (const char* figure : {"hit_tokens", "ssd_written_bytes"})
    CHECK(live[figure].get<double>() == Approx(simulated[figure].get<double>()).epsilon(0.03));
}

TEST_CASE("writes by demotion are measured and judged like the others") {
  TestDaemon daemon({"--ram", "1MiB", "--ssd", "8MiB", "--policy", "benefit", "--metrics",
                     "127.0.0.1:0", "--check-ssd-write-ms", "60000", "--check-ram-ms", "60000"});
  TestWorker worker(daemon.runtime_dir(), KiB(16), 4);
  // Once the SSD is full and the policy has experience, it writes only what leaves RAM.
  for (uint32_t name = 0; name < 400; ++name) {
    worker.Publish(ChainNamed(name, 4));
    if (name >= 30) worker.client.Acquire(worker.space, ChainNamed(name - 30, 4));
  }
  daemon.Flush();
  const Scrape metrics(daemon.Status());
  const double demoted = metrics.Sum("tier_io_seconds_count", {"ssd", "write", "demotion"});
  const double stored =
      demoted + metrics.Sum("tier_io_seconds_count", {"ssd", "write", "write-behind"});
  CHECK(demoted > 100);
  CHECK(metrics.Sum("tier_io_seconds_count", {"ram", "read", "demotion"}) == demoted);
  const json check = json::parse(
      RunProgram({"kvtier", "check", "--runtime-dir", daemon.runtime_dir(), "--json"}).out);
  for (const json& finding : check["findings"]) {
    if (finding["criterion"] != "ssd_write_p95" && finding["criterion"] != "ram_p95") continue;
    CHECK(finding["verdict"] == "pass");
    CHECK(finding["samples"] >= stored);
  }
}

TEST_CASE("reports of a fast prefill make Acquire decline and decisions shows why without a key") {
  TestDaemon daemon({"--ram", "8MiB", "--policy", "benefit", "--prefill-us", "1000000"});
  TestWorker worker(daemon.runtime_dir(), MiB(1), 4);
  const KeyChain keys = ChainNamed(1, 4);
  worker.Publish(keys);
  CHECK(worker.Restore(keys).valid_length == 4);
  Must(worker.client.Report(worker.space, {.prefill_time = 1us, .prefill_tokens = Tokens(4096)}));
  const Lease lease = worker.client.Acquire(worker.space, keys);
  CHECK_FALSE(lease.is_hit());
  CHECK(lease.declined() == Decline::kSlowerThanPrefill);

  const json last =
      RunForJson({"kvtier", "decisions", "--runtime-dir", daemon.runtime_dir()})["decisions"]
          .back();
  CHECK(last["action"] == "decline");
  CHECK(last["segments"] == 4);
  CHECK(last["restore_seconds"] > last["prefill_seconds"]);
  const std::string text =
      RunProgram({"kvtier", "decisions", "--runtime-dir", daemon.runtime_dir()}).out;
  CHECK_THAT(text, Contains("faster_than_prefill") && Contains("slower_than_prefill"));
  CHECK_THAT(text + last.dump(), !Contains(absl::BytesToHexString(keys.packed.substr(0, 4))));
}

TEST_CASE("a prompt whose conversation has ended leaves before older ones") {
  TestDaemon daemon({"--ram", "1MiB", "--policy", "benefit"});
  TestWorker worker(daemon.runtime_dir(), KiB(256), 1);
  for (uint32_t name = 0; name < 4; ++name) worker.Publish(ChainNamed(name, 1));
  Must(worker.client.Report(worker.space,
                            {.last_key = ChainNamed(1, 1).packed, .hint = Hint::kEnded}));
  worker.Publish(ChainNamed(4, 1));
  CHECK(worker.client.Probe(worker.space, ChainNamed(0, 1)).hit.length == 1);
  CHECK(worker.client.Probe(worker.space, ChainNamed(1, 1)).hit.length == 0);
  CHECK_THAT(std::string(worker.client.Report(worker.space, {.hint = Hint::kEnded}).message()),
             Contains("last_key"));
}

TEST_CASE("a recording has renumbered ids and can be simulated") {
  TestDaemon daemon({"--ram", "1MiB"});
  const std::string trace = daemon.dir / "trace.jsonl";
  const std::vector<std::string> record = {"kvtier", "record", trace, "--runtime-dir",
                                           daemon.runtime_dir()};
  bench::Process recorder = StartProgram(record);
  REQUIRE(Eventually([&] { return recorder.err().starts_with("Recording"); }));
  CheckRefused(record, 1, "another recording");

  TestWorker worker(daemon.runtime_dir(), KiB(4), 4);
  worker.client.Acquire(worker.space, ChainNamed(7, 2));
  worker.client.Acquire(worker.space, ChainNamed(9, 1), {.request_id = "asks twice"});
  worker.client.Acquire(worker.space, ChainNamed(9, 1), {.request_id = "asks twice"});
  worker.client.Acquire(worker.space, KeySpan(ChainNamed(7, 3)).From(1));
  REQUIRE(Eventually([&] { return std::ranges::count(ReadFile(trace), '\n') == 3; }));
  recorder.Signal(SIGINT);
  CHECK(recorder.Wait() == 0);
  CHECK_THAT(recorder.err(), Contains("3 requests") && Contains("--bytes-per-token"));
  CHECK_THAT(ReadFile(trace), Contains("[0, 1]") && Contains("[2]") && Contains("[0, 1, 3]"));
  CHECK(RunForJson({"kvtier-bench", "simulate", trace, "--policy", "lru",
                    "--settle"})["hit_tokens"] == 32);
}

TEST_CASE("simulate sweeps sizes into a plot and refuses what it cannot run") {
  const bench::TempDir dir = Must(bench::TempDir::Create());
  const std::string trace = dir / "<a&b>.jsonl";
  WriteFile(trace, R"({"input_length": 512, "hash_ids": [1]})");
  const json cells = RunForJson({"kvtier-bench", "simulate", trace, "--ram", "1g,2g", "--ssd",
                                 "0,4g,8g", "--plot", dir / "plot.svg"});
  CHECK(cells.size() == 12);
  CHECK_THAT(ReadFile(dir / "plot.svg"),
             Contains("benefit, RAM 2 GiB") && Contains("&lt;a&amp;b&gt;"));
  CheckRefused({"kvtier-bench", "simulate"}, 2, "--generate");
  CheckRefused({"kvtier-bench", "simulate", trace, "--policy", "mru"}, 2, "mru");
  CheckRefused({"kvtier-bench", "simulate", trace, "--policy", "arc"}, 2, "--ideal-devices");
  CHECK(RunForJson({"kvtier-bench", "simulate", trace, "--policy", "arc", "--ideal-devices",
                    "--plot", dir / "plot.svg"})["policy"] == "arc");
  CheckRefused({"kvtier-bench", "simulate", trace, "--ram", "1MiB"}, 1, "largest segment");
  CheckRefused({"kvtierd", "--ssd-writes-per-day", "1TB"}, 2, "--policy benefit");
}

}  // namespace
}  // namespace kvtier
