// The three programs, run as a user would.
#include <csignal>
#include <nlohmann/json.hpp>
#include <sstream>

#include "bench/harness/workloads.h"
#include "tests/support/checks.h"
#include "tests/support/programs.h"
#include "tests/support/test_worker.h"

namespace kvtier {
namespace {

using Catch::Contains;
using nlohmann::json;

TEST_CASE("replay hits every repeated block through both tiers and status agrees") {
  TestDaemon daemon({"--ram", "2MiB", "--ssd", "64MiB"});
  std::ostringstream trace;
  std::set<uint64_t> seen;
  uint64_t blocks = 0;
  for (const bench::Trace& turn : bench::GrowingConversations(12, 4, 1)) {
    bench::WriteTrace(turn, trace);
    for (const bench::TraceRequest& request : turn) {
      blocks += request.ids.size();
      seen.insert(request.ids.begin(), request.ids.end());
    }
  }
  WriteFile(daemon.dir / "trace.jsonl", trace.str());
  const std::vector<std::string> replay = {"kvtier-bench",
                                           "replay",
                                           daemon.dir / "trace.jsonl",
                                           "--runtime-dir",
                                           daemon.runtime_dir(),
                                           "--bytes-per-token",
                                           "128"};
  const auto with = [&](std::vector<std::string> more) {
    more.insert(more.begin(), replay.begin(), replay.end());
    return more;
  };

  const json first = RunForJson(with({"--settle"}));
  CHECK(first["requests"] == 48);
  CHECK(first["hit_tokens"] == (blocks - seen.size()) * 512);
  CHECK(first["hit_tokens_by_tier"]["gpu"] == 0);
  CHECK(first["hit_tokens_by_tier"]["ram"] > 0);
  CHECK(first["hit_tokens_by_tier"]["ssd"] > 0);
  CHECK(first["ssd_written_bytes"] == seen.size() * 512 * 128);
  CHECK(first["wrong_segments"] == 0);
  CHECK(first["failed_requests"] == 0);

  const json status = RunForJson({"kvtier", "status", "--runtime-dir", daemon.runtime_dir()});
  CHECK(status["tiers"][1]["hit_tokens"] == first["hit_tokens_by_tier"]["ssd"]);
  CHECK(RunForJson({"kvtier", "flush", "--runtime-dir", daemon.runtime_dir()})["ssd_segments"] ==
        seen.size());
  CHECK_THAT(RunProgram({"kvtier", "status", "--runtime-dir", daemon.runtime_dir()}).out,
             Contains("Requests: 48"));
  CHECK(RunForJson(with({"--workers", "4"}))["hit_tokens"] == blocks * 512);
  CHECK(RunForJson(with({"--requests", "5"}))["requests"] == 5);
}

TEST_CASE("replay notices wrong bytes") {
  TestDaemon daemon({"--ram", "2MiB"});
  const bench::TraceRequest request{Tokens(1024), {1, 2}};
  TestWorker impostor(daemon.runtime_dir(), KiB(4), 2,
                      {.model = "replay",
                       .engine = "kvtier-bench",
                       .extras = {{"bytes_per_token", "8"}},
                       .shape = {Tokens(512)}});
  Must(impostor.Publish(bench::KeysOf(request)).status);
  std::ostringstream trace;
  bench::WriteTrace({request}, trace);
  WriteFile(daemon.dir / "trace.jsonl", trace.str());
  CheckRefused({"kvtier-bench", "replay", daemon.dir / "trace.jsonl", "--runtime-dir",
                daemon.runtime_dir(), "--bytes-per-token", "8"},
               1, "2 segments came back wrong");
}

TEST_CASE("the demo shows hits from both tiers across a crash") {
  const Ran ran = RunProgram({"kvtier-bench", "demo"});
  CAPTURE(ran.err);
  CHECK(ran.code == 0);
  CHECK_THAT(ran.out,
             Contains("from SSD") && Contains("kill -9") && Contains("byte by byte: 0 wrong"));
}

TEST_CASE("the example worker gets a hit on its second run") {
  TestDaemon daemon({"--ram", "2MiB"});
  const std::vector<std::string> example = {"/usr/bin/env",
                                            "KVTIER_RUNTIME_DIR=" + daemon.runtime_dir(),
                                            bench::ProgramPath("kvtier-example")};
  CHECK(RunProgram(example).out == "restored 0 of 4 segments, published 4\n");
  CHECK(RunProgram(example).out == "restored 4 of 4 segments, published 0\n");
}

TEST_CASE("speed reports each ratio as the worst of its three rows") {
  const json report =
      RunForJson({"kvtier-bench", "speed", "--prefix", "32MiB", "--pairs", "1", "--steps", "10"});
  CHECK_THAT(report["not_measured"].get<std::string>(), Contains("GPU ratios"));
  for (const char* name :
       {"ram_restore_vs_best_copy", "publish_vs_best_copy", "many_workers_vs_one",
        "ssd_restore_vs_direct_read", "ssd_persist_vs_direct_write"}) {
    std::vector<double> ratios;
    for (const json& comparison : report["comparisons"]) {
      if (comparison["name"] == name) ratios.push_back(comparison["ratio"]);
    }
    REQUIRE(ratios.size() == 3);
    CHECK(report["ratios"][name] == std::ranges::min(ratios));
  }
  for (const char* name : {"probe_vs_empty_rpc", "warm_p99_under_writes_vs_control"}) {
    double worst = 0;
    for (const json& comparison : report["comparisons"]) {
      if (comparison["name"] != name) continue;
      worst = std::max(worst, comparison["kvtier"]["milliseconds"].get<double>() /
                                  comparison["baseline"]["milliseconds"].get<double>());
    }
    CHECK(report["ratios"][name].get<double>() == Approx(worst));
  }
}

// A sanitizer's own memory would count.
#if !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)
TEST_CASE("scale finds the daemon's memory within its bound") {
  const Ran ran =
      RunProgram({"kvtier-bench", "scale", "--segments", "20000", "--churn-mib", "256"});
  CAPTURE(ran.err);
  CHECK(ran.code == 0);
  CHECK_THAT(ran.out, Contains("20000") && Contains("Write amplification: 1."));
}
#endif

TEST_CASE("a daemon that cannot start says why and disturbs no other") {
  TestDaemon daemon({"--ram", "2MiB", "--ssd", "8MiB", "--metrics", "127.0.0.1:0"});
  const auto kvtierd = [&](std::vector<std::string> flags) {
    flags.insert(flags.begin(), {"kvtierd", "--runtime-dir", daemon.dir / "other", "--ram", "1MiB",
                                 "--metrics", "off"});
    return flags;
  };
  CheckRefused(kvtierd({"--ram", "1024"}), 2, "--ram: \"1024\" has no unit");
  CheckRefused(kvtierd({"--rum", "1GiB"}), 2, "--rum");
  CheckRefused(kvtierd({"--config", daemon.dir / "none.toml"}), 2, "none.toml");
  CheckRefused(kvtierd({"--runtime-dir", daemon.runtime_dir()}), 1,
               "--runtime-dir " + daemon.runtime_dir() + " is held by another kvtierd");
  CheckRefused(kvtierd({"--ssd-dir", daemon.dir / "ssd"}), 1,
               "--ssd-dir " + daemon.dir / "ssd" + " is held by another kvtierd");
  CheckRefused(kvtierd({"--ssd-dir", daemon.dir / "new", "--ssd", "900TiB"}), 1,
               "--ssd 900 TiB is more than");
  CheckRefused(kvtierd({"--gpu", "1GiB"}), 1, "NVIDIA driver");
  CheckRefused(kvtierd({"--share-gpu-pool"}), 2, "set --gpu");
  CheckRefused(kvtierd({"--metrics", daemon.Status().metrics_address()}), 1, "--metrics");
  CheckRefused(kvtierd({"--runtime-dir", daemon.dir / std::string(120, 'x')}), 1,
               "shorter --runtime-dir");
  CHECK(TestWorker(daemon.runtime_dir(), KiB(4), 1)
            .Publish(ChainNamed(1, 1))
            .Count(Outcome::kStored) == 1);
  CHECK(daemon.Flush().ssd_segments() == 1);
}

TEST_CASE("the tools say what is wrong and exit 1 for a failure and 2 for wrong usage") {
  const auto dir = Must(bench::TempDir::Create());
  CheckRefused({"kvtier", "status", "--runtime-dir", dir.path()}, 1, "no daemon is running");
  CheckRefused({"kvtier"}, 2, "status");
  CheckRefused({"kvtier-bench", "replay", dir / "none", "--runtime-dir", dir.path()}, 2,
               "--bytes-per-token");
  CheckRefused({"kvtier-bench", "replay", dir / "none", "--runtime-dir", dir.path(),
                "--bytes-per-token", "-1"},
               2, "whole number");
  CheckRefused({"kvtier-bench", "replay", dir / "none", "--runtime-dir", dir.path(),
                "--bytes-per-token", "1"},
               1, "cannot open");
}

TEST_CASE("a worker's name stays one line of text in the log") {
  TestDaemon daemon({"--ram", "2MiB"});
  Must(Client({daemon.runtime_dir(), "a\nerror {} %s"}).CheckDaemon());
  CHECK_THAT(daemon.process().err(), Contains(R"(worker "a\nerror {} %s" attached)"));
}

}  // namespace
}  // namespace kvtier
