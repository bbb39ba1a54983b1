// The metrics, rules and dashboard against a real Prometheus.
#include <nlohmann/json.hpp>
#include <set>
#include <sstream>

#include "absl/strings/str_replace.h"
#include "tests/support/checks.h"
#include "tests/support/scrape.h"
#include "tests/support/test_worker.h"

namespace kvtier {
namespace {

using nlohmann::json;

constexpr const char* kRules = KVTIER_SOURCE_DIR "/deploy/prometheus-rules.yml";

// tools/fetch-prometheus provides the programs where the system does not.
std::vector<std::string> WithPrometheus(std::vector<std::string> arguments) {
  arguments.insert(arguments.begin(),
                   {"/usr/bin/env", fmt::format("PATH={}:{}/build/prometheus/usr/bin",
                                                std::getenv("PATH"), KVTIER_SOURCE_DIR)});
  return arguments;
}

std::set<std::string> MetricsNamedIn(const std::string& text) {
  std::set<std::string> names;
  for (size_t at = 0; (at = text.find("kvtier_", at)) != std::string::npos; ++at) {
    names.insert(text.substr(at, text.find_first_not_of("abcdefghijklmnopqrstuvwxyz_", at) - at));
  }
  return names;
}

// On the test device, so that the GPU's metrics exist too.
struct FullDaemon {
  FullDaemon() {
    setenv("LD_LIBRARY_PATH", bench::ProgramPath("../test-device").c_str(), 1);
    setenv("TEST_DEVICE_DIR", device_dir.path().c_str(), 1);
    setenv("CUDA_VISIBLE_DEVICES", "0", 1);
    daemon.emplace(std::vector<std::string>{"--ram", "1MiB", "--ssd", "8MiB", "--gpu", "1MiB",
                                            "--metrics", "127.0.0.1:0"});
    unsetenv("LD_LIBRARY_PATH");
  }

  const bench::TempDir device_dir = Must(bench::TempDir::Create());
  std::optional<TestDaemon> daemon;
};

TEST_CASE_METHOD(FullDaemon, "the manual lists exactly the metrics and reasons that exist") {
  const Scrape metrics(daemon->Status());
  const std::vector<std::string> families = metrics.Families();
  const std::string manual = ReadFile(KVTIER_SOURCE_DIR "/docs/operating/metrics.md");
  CHECK(MetricsNamedIn(manual) == std::set(families.begin(), families.end()));
  for (const char* label : {"reason=\"", "event=\"", "phase=\"", "cause=\"", "criterion=\""}) {
    for (size_t at = 0; (at = metrics.text.find(label, at)) != std::string::npos;) {
      at += std::strlen(label);
      const std::string value = metrics.text.substr(at, metrics.text.find('"', at) - at);
      if (manual.find("`" + value + "`") == std::string::npos) FAIL("the manual lacks " << value);
    }
  }
  CHECK(metrics.Sum("gpu_utilization_ratio") == Approx(0.42));
}

TEST_CASE_METHOD(FullDaemon, "promtool accepts the metrics and the rules") {
  WriteFile(daemon->dir / "metrics", Scrape(daemon->Status()).text);
  for (const Ran& ran : {RunProgram(WithPrometheus({"sh", "-c", "promtool check metrics < \"$0\"",
                                                    daemon->dir / "metrics"})),
                         RunProgram(WithPrometheus({"promtool", "check", "rules", kRules}))}) {
    CAPTURE(ran.out, ran.err);
    CHECK(ran.code == 0);
  }
}

TEST_CASE_METHOD(
    FullDaemon, "a real Prometheus scrapes the daemon and answers every rule and dashboard query") {
  const bench::TempDir& dir = daemon->dir;
  const json config = {
      {"global", {{"scrape_interval", "200ms"}, {"evaluation_interval", "200ms"}}},
      {"rule_files", {kRules}},
      {"scrape_configs",
       {{{"job_name", "kvtier"},
         {"static_configs", {{{"targets", {daemon->Status().metrics_address()}}}}}}}}};
  WriteFile(dir / "prometheus.yml", config.dump());
  const bench::Process prometheus = Must(bench::Process::Start(
      WithPrometheus({"prometheus", "--config.file", dir / "prometheus.yml", "--storage.tsdb.path",
                      dir / "tsdb", "--web.listen-address", "127.0.0.1:0"})));
  const std::string marker = "msg=\"Listening on\" address=";
  REQUIRE(
      Eventually([&] { return prometheus.err().find("Server is ready") != std::string::npos; }));
  std::string address;
  std::istringstream(prometheus.err().substr(prometheus.err().find(marker) + marker.size())) >>
      address;
  const auto ask = [&](const std::string& path, const std::string& query = "") {
    const Ran ran = HttpGet(address + "/api/v1/" + path, {"--data-urlencode", "query=" + query});
    CAPTURE(query, ran.out);
    REQUIRE(ran.code == 0);
    return json::parse(ran.out)["data"];
  };
  const auto has_series = [&](const std::string& query) {
    return !ask("query", query)["result"].empty();
  };

  REQUIRE(Eventually([&] { return has_series("kvtier_requests_total"); }));
  TestWorker worker(daemon->runtime_dir(), KiB(4), 2);
  worker.Restore(ChainNamed(1, 2));
  worker.Publish(ChainNamed(1, 2));
  REQUIRE(Eventually([&] { return has_series("kvtier_unique_bytes == 8192"); }));

  std::vector<std::string> queries;
  const json rules = ask("rules")["groups"].at(0)["rules"];
  for (const json& rule : rules) {
    CHECK(rule["health"] == "ok");
    ask("query", queries.emplace_back(rule["query"]));
  }
  const json dashboard = json::parse(ReadFile(KVTIER_SOURCE_DIR "/deploy/grafana-dashboard.json"));
  queries.push_back(dashboard["templating"].dump());
  for (const json& panel : dashboard["panels"]) {
    for (const json& target : panel["targets"]) {
      const std::string& query = queries.emplace_back(absl::StrReplaceAll(
          target["expr"].get<std::string>(), {{"$instance", ".*"}, {"$__rate_interval", "1m"}}));
      CAPTURE(query);
      CHECK(has_series(query));
    }
  }
  REQUIRE(queries.size() > 30);
  for (const std::string& query : queries) {
    for (const std::string& name : MetricsNamedIn(query)) {
      CAPTURE(name);
      CHECK(has_series(name));
    }
  }
}

}  // namespace
}  // namespace kvtier
