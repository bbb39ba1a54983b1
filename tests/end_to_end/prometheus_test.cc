// The metrics, rules and dashboard against a real Prometheus.
#include <arpa/inet.h>

#include <map>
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

// Holds a port on loopback without listening, so that it stands for a store that is down.
std::string UrlOfDeadStore(const UniqueFd& socket) {
  sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  socklen_t size = sizeof address;
  REQUIRE(bind(socket.get(), reinterpret_cast<sockaddr*>(&address), size) == 0);
  REQUIRE(getsockname(socket.get(), reinterpret_cast<sockaddr*>(&address), &size) == 0);
  return fmt::format("valkey://127.0.0.1:{}", ntohs(address.sin_port));
}

// On the test device, with a tenant and with a shared store, so that their metrics exist too.
struct FullDaemon {
  FullDaemon() {
    setenv("LD_LIBRARY_PATH", bench::ProgramPath("../test-device").c_str(), 1);
    setenv("TEST_DEVICE_DIR", device_dir.path().c_str(), 1);
    setenv("CUDA_VISIBLE_DEVICES", "0", 1);
    daemon.emplace(std::vector<std::string>{"--ram", "1MiB", "--ssd", "8MiB", "--gpu", "1MiB",
                                            "--metrics", "127.0.0.1:0", "--remote",
                                            UrlOfDeadStore(store)});
    unsetenv("LD_LIBRARY_PATH");
    REQUIRE(RunProgram({"kvtier", "limits", "--runtime-dir", daemon->runtime_dir(), "--tenant", "a",
                        "--ram-reserve", "64KiB", "--ram-limit", "512KiB", "--ssd-reserve", "64KiB",
                        "--ssd-limit", "4MiB"})
                .code == 0);
    worker.emplace(daemon->runtime_dir(), KiB(4), 2, spec);
  }

  const bench::TempDir device_dir = Must(bench::TempDir::Create());
  const UniqueFd store{socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)};
  std::optional<TestDaemon> daemon;
  // The name must be escaped, and Prometheus 2 does not match its newline with ".*".
  NamespaceSpec spec{.model = "two \"lines\"\n\\", .tenant = "a", .shape = {Tokens(16)}};
  std::optional<TestWorker> worker;
};

TEST_CASE_METHOD(FullDaemon, "the manual lists exactly the metrics and reasons that exist") {
  const Scrape metrics(daemon->Status());
  const std::vector<std::string> families = metrics.Families();
  const std::string manual = ReadFile(KVTIER_SOURCE_DIR "/docs/operating/metrics.md");
  CHECK(MetricsNamedIn(manual) == std::set(families.begin(), families.end()));
  const std::string pages = manual + ReadFile(KVTIER_SOURCE_DIR "/docs/operating/usage.md") +
                            ReadFile(KVTIER_SOURCE_DIR "/docs/operating/remote.md");
  for (const char* label : {"reason=\"", "event=\"", "phase=\"", "cause=\"", "criterion=\""}) {
    for (size_t at = 0; (at = metrics.text.find(label, at)) != std::string::npos;) {
      at += std::strlen(label);
      const std::string value = metrics.text.substr(at, metrics.text.find('"', at) - at);
      if (pages.find("`" + value + "`") == std::string::npos) FAIL("the manual lacks " << value);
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

TEST_CASE("misses because of another namespace raise an alert once they are common") {
  const auto series = [](const char* name, const char* model, const char* values) {
    return json{{"series", fmt::format("kvtier_tenant_{}tenant='a', model='{}', instance='node'}}",
                                       name, model)},
                {"values", values}};
  };
  const char* misses = "misses_total{reason='other_namespace', ";
  const json alert = {
      {"exp_labels",
       {{"severity", "warning"}, {"tenant", "a"}, {"model", "often"}, {"instance", "node"}}},
      {"exp_annotations",
       {{"summary",
         R"(Engines of model "often" and tenant "a" on node cannot share their KV; kvtier ls names the setting that differs.)"}}}};
  const json test = {
      {"interval", "1m"},
      {"input_series",
       {series("requests_total{", "often", "0+10x60"), series(misses, "often", "0+3x60"),
        series("requests_total{", "seldom", "0+10x60"), series(misses, "seldom", "0+1x60")}},
      {"alert_rule_test",
       {{{"eval_time", "45m"},
         {"alertname", "KvtierNamespacesDiffer"},
         {"exp_alerts", json::array({alert})}}}}};
  const bench::TempDir dir = Must(bench::TempDir::Create());
  WriteFile(dir / "test.yml",
            json{{"rule_files", {kRules}}, {"tests", json::array({test})}}.dump());
  const Ran ran = RunProgram(WithPrometheus({"promtool", "test", "rules", dir / "test.yml"}));
  CAPTURE(ran.out, ran.err);
  CHECK(ran.code == 0);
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
  spec.key_dtype = "fp8";
  TestWorker drifted(daemon->runtime_dir(), KiB(4), 2, spec);
  worker->Restore(ChainNamed(1, 2));
  worker->Publish(ChainNamed(1, 2));
  drifted.Restore(ChainNamed(1, 2));
  worker->Restore(ChainNamed(1, 2));
  REQUIRE(Eventually([&] {
    return has_series("kvtier_unique_bytes == 8192 and kvtier_restored_tokens_total > 0");
  }));

  std::vector<std::string> queries;
  const json rules = ask("rules")["groups"].at(0)["rules"];
  for (const json& rule : rules) {
    CHECK(rule["health"] == "ok");
    ask("query", queries.emplace_back(rule["query"]));
  }
  const json dashboard = json::parse(ReadFile(KVTIER_SOURCE_DIR "/deploy/grafana-dashboard.json"));
  queries.push_back(dashboard["templating"].dump());
  std::map<std::string, std::string> variables = {{"$__rate_interval", "1m"}};
  for (const json& variable : dashboard["templating"]["list"])
    variables["$" + variable["name"].get<std::string>()] = variable.value("allValue", "");
  for (const json& panel : dashboard["panels"]) {
    for (const json& target : panel.value("targets", json::array())) {
      const std::string& query =
          queries.emplace_back(absl::StrReplaceAll(target["expr"].get<std::string>(), variables));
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
