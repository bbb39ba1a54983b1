// Metrics, status and the check of a running daemon.
#include <csignal>
#include <limits>
#include <nlohmann/json.hpp>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "base/sha256.h"
#include "tests/support/checks.h"
#include "tests/support/raw_worker.h"
#include "tests/support/scrape.h"
#include "tests/support/test_worker.h"

namespace kvtier {
namespace {

using namespace std::chrono_literals;
using Catch::Contains;
using nlohmann::json;

struct Checked {
  explicit Checked(const std::string& runtime_dir)
      : ran(RunProgram({"kvtier", "check", "--runtime-dir", runtime_dir, "--json"})) {
    const json report = json::parse(ran.out);
    for (const json& finding : report["findings"])
      findings[finding["criterion"].get<std::string>()] = finding;
  }

  Ran ran;
  json findings;
};

TEST_CASE("an SSD that is filled by background writes alone is still measured and judged") {
  EmbeddedDaemon daemon(MiB(4), MiB(16));
  daemon.config.metrics = "127.0.0.1:0";
  // Far above any noise, so that only the disk's stall below decides a verdict.
  daemon.config.criteria.ssd_read_p95 = daemon.config.criteria.ram_p95 = 1min;
  const bool slow = GENERATE(false, true);
  if (!slow) daemon.config.criteria.ssd_write_p95 = 1min;
  daemon.Restart();
  const std::string& runtime_dir = daemon.config.runtime_dir;
  const Checked idle(runtime_dir);
  CHECK(idle.ran.code == 3);
  CHECK(idle.findings.size() == 4);

  TestWorker worker(runtime_dir, KiB(16), 32);
  if (slow) daemon.disk.Stall();
  worker.Publish(ChainNamed(0, 32));
  if (slow) CHECK(Eventually([&] { return Checked(runtime_dir).ran.code == 1; }));
  daemon.disk.Resume();
  Must(daemon.admin().Flush());

  const Scrape metrics(daemon.Status());
  CHECK(metrics.Sum("tier_io_seconds_count", {"ram", "read", "write-behind"}) == 32);
  CHECK(metrics.Sum("tier_io_seconds_count", {"ssd", "write", "write-behind"}) == 32);
  CHECK(metrics.Sum("tier_io_seconds_count", {"ssd", "request"}) +
            metrics.Sum("phase_seconds_count", {"read"}) +
            metrics.Sum("phase_seconds_count", {"encode"}) ==
        0);
  CHECK(metrics.Sum("tier_io_device_seconds_total", {"ssd", "write-behind"}) > 0);
  CHECK(metrics.Sum("tier_io_device_seconds_total", {"ram"}) == 0);
  const Checked written(runtime_dir);
  CHECK(written.ran.code == (slow ? 1 : 3));
  CHECK(written.findings["ssd_write_p95"]["verdict"] == (slow ? "fail" : "pass"));
  CHECK(written.findings["ram_p95"]["verdict"] == "pass");
  CHECK(written.findings["ram_p95"]["samples"] == 64);
  CHECK(written.findings["ssd_read_p95"]["verdict"] == "no data");
  if (slow) return;

  for (uint32_t name = 1; name < 20; ++name) worker.Publish(ChainNamed(name, 32));
  for (uint32_t name = 0; name < 20; ++name) worker.Restore(ChainNamed(name, 32));
  const Ran passed = RunProgram({"kvtier", "check", "--runtime-dir", runtime_dir});
  CHECK(passed.code == 0);
  CHECK_THAT(passed.out, Contains("hit_rate") && Contains("100.0%") && Contains(": pass."));
}

TEST_CASE("a disk that hangs after many fast writes fails the check through its backlog") {
  EmbeddedDaemon daemon(MiB(4), MiB(32));
  daemon.Restart();
  TestWorker small(daemon.config.runtime_dir, KiB(4), 100);
  small.Publish(ChainNamed(1, 100));
  Must(daemon.admin().Flush());
  daemon.disk.Stall();
  // Only two of these fit in the window of writes in flight.
  TestWorker(daemon.config.runtime_dir, KiB(400), 9).Publish(ChainNamed(2, 9));
  CHECK(Eventually([&] {
    return Checked(daemon.config.runtime_dir).findings["ssd_write_p95"]["verdict"] == "fail";
  }));
}

TEST_CASE("the counters agree with what the client sent and with the kernel") {
  TestDaemon daemon(
      {"--ram", "8MiB", "--ssd", "128MiB", "--metrics", "127.0.0.1:0", "--arena-view", "on"});
  const auto kernel = [&](const std::string& field) {
    const std::string io = ReadFile(fmt::format("/proc/{}/io", daemon.process().pid()));
    return std::stod(io.substr(io.find("\n" + field + ": ") + field.size() + 3));
  };
  const Bytes segment = GENERATE(KiB(4), KiB(256));
  const uint32_t length = MiB(2) / segment;
  const double chain = static_cast<double>(MiB(2).count());
  TestWorker worker(daemon.runtime_dir(), segment, length);
  const Scrape before(daemon.Status());
  const double read_before = kernel("read_bytes");
  const double written_before = kernel("write_bytes");
  for (uint32_t name = 0; name < 9; ++name) {
    worker.Restore(ChainNamed(name, length));
    worker.Publish(ChainNamed(name, length), static_cast<Path>(name % 3));
    daemon.Flush();
  }
  worker.Publish(ChainNamed(8, length));
  for (uint32_t name = 0; name < 3; ++name)
    worker.Restore(ChainNamed(name, length), static_cast<Path>(name));

  const Scrape metrics(daemon.Status());
  const auto grown = [&](const std::vector<std::string>& labels) {
    return metrics.Sum("tier_io_bytes_total", labels) - before.Sum("tier_io_bytes_total", labels);
  };
  CHECK(grown({"ssd", "write"}) == Approx(kernel("write_bytes") - written_before).epsilon(0.05));
  CHECK(grown({"ssd", "read"}) == Approx(kernel("read_bytes") - read_before).epsilon(0.05));
  CHECK(grown({"ssd", "write", "maintenance"}) > 0);
  CHECK(grown({"ssd", "write", "write-behind"}) == 9 * chain);
  CHECK(grown({"ram", "write", "request"}) + grown({"ram", "write", "read-ahead"}) == 12 * chain);
  CHECK(grown({"ram", "read", "request"}) == 3 * chain);
  CHECK(metrics.Sum("logical_bytes_total", {"publish"}) == 10 * chain);
  CHECK(metrics.Sum("logical_bytes_total", {"restore"}) == 3 * chain);
  CHECK(metrics.Sum("unique_bytes") == 9 * chain);
  CHECK(metrics.Sum("copied_bytes_total") == 12 * chain);
  CHECK(metrics.Sum("allocated_bytes_total", {"ssd"}) == 9 * chain);
  CHECK(metrics.Sum("transient_peak_bytes") == chain);
  CHECK(metrics.Sum("transient_bytes") + metrics.Sum("queue_depth") == 0);
  CHECK(metrics.Sum("restored_tokens_total") == 3 * length * 16);
  CHECK(metrics.Sum("suffix_prefill_tokens_total") == 9 * length * 16);
  CHECK(metrics.Sum("tier_events_total", {"ssd", "hit"}) == 3);
  CHECK(metrics.Sum("tier_events_total", {"cold_fallback", "not_stored"}) == 9);
  CHECK(metrics.Sum("tier_events_total", {"ram", "promotion"}) == 3 * length);
  // A hit in RAM is read through a view, for which the daemon copies nothing.
  CHECK(worker.Restore(ChainNamed(2, length), Path::kPrivate).valid_length == length);
  CHECK(Scrape(daemon.Status()).Sum("copied_bytes_total") == 12 * chain);
  CHECK(metrics.Sum("tier_events_total", {"ram", "demotion"}) == 8 * length);
  for (const char* name : {"ssd_busy_seconds_total", "cpu_seconds_total", "compaction_debt_bytes",
                           "file_operations_total"})
    CHECK(metrics.Sum(name) > 0);
}

TEST_CASE("reports feed throughput and goodput and absurd ones change nothing") {
  TestDaemon daemon({"--ram", "1MiB", "--metrics", "127.0.0.1:0", "--goodput-ttft-ms", "500"});
  Client client({.runtime_dir = daemon.runtime_dir()});
  Must(client.Report({.ttft = 400ms,
                      .tpot = 20ms,
                      .decode_events = {19ms, 21ms},
                      .output_tokens = Tokens(3),
                      .import_time = 1ms}));
  Must(client.Report({.ttft = 600ms, .tpot = 20ms, .output_tokens = Tokens(10)}));
  Must(client.Report({.ttft = 400ms, .tpot = 101ms, .output_tokens = Tokens(100)}));
  Must(client.Report({.ttft = 400ms, .output_tokens = Tokens(1000)}));

  const RawWorker raw(daemon.runtime_dir());
  v1::ReportReply reply;
  using Limits = std::numeric_limits<double>;
  for (const double bad : {Limits::quiet_NaN(), Limits::infinity(), -1e-9, 3601.0}) {
    for (const auto set :
         {&v1::ReportRequest::set_ttft_seconds, &v1::ReportRequest::set_tpot_seconds,
          &v1::ReportRequest::set_prefill_seconds, &v1::ReportRequest::set_export_seconds,
          &v1::ReportRequest::set_import_seconds, &v1::ReportRequest::add_decode_event_seconds}) {
      v1::ReportRequest request;
      request.set_output_tokens(1);
      (request.*set)(bad);
      CHECK_THAT(raw.Call("Report", request, reply),
                 IsError(Code::kInvalidArgument, "_seconds is"));
    }
  }
  CHECK_THAT(client.Report({.ttft = 1ms, .output_tokens = Tokens(UINT64_MAX)}),
             IsError(Code::kInvalidArgument, "output_tokens"));

  const Scrape metrics(daemon.Status());
  CHECK(metrics.Sum("ttft_seconds_count") == 4);
  CHECK(metrics.Sum("tpot_seconds_count") == 3);
  CHECK(metrics.Sum("decode_event_seconds_sum") == Approx(0.04));
  CHECK(metrics.Sum("phase_seconds_count", {"import"}) == 1);
  CHECK(metrics.Sum("output_tokens_total") == 1113);
  CHECK(metrics.Sum("good_output_tokens_total") == 3);
  CHECK(metrics.Sum("good_requests_total") == 1);
}

// The forms in which six bytes of a secret could show. They are lower case, like the text searched.
std::vector<std::string> EncodingsOf(std::string_view secret) {
  std::vector<std::string> forms;
  for (const size_t skip : {0, 1, 2, 26}) {
    const std::string part(secret.substr(skip, 6));
    const std::string reversed(part.rbegin(), part.rend());
    forms.insert(forms.end(), {part, absl::BytesToHexString(part), absl::BytesToHexString(reversed),
                               absl::Base64Escape(part), absl::WebSafeBase64Escape(part),
                               absl::CEscape(part), absl::CHexEscape(part)});
  }
  uint64_t number = 0;
  std::memcpy(&number, secret.data(), sizeof number);
  forms.insert(forms.end(), {std::to_string(number), std::to_string(__builtin_bswap64(number))});
  for (std::string& form : forms) absl::AsciiStrToLower(&form);
  return forms;
}

TEST_CASE(
    "no key shows in the log or metrics or status and workers' names add only so many series") {
  TestDaemon daemon(
      {"--ram", "1MiB", "--ssd", "8MiB", "--metrics", "127.0.0.1:0", "--log-level", "debug"});
  const KeyChain keys = ChainNamed(1, 4);
  std::string shown;
  const auto look = [&] {
    shown += Scrape(daemon.Status()).text + daemon.process().err();
    for (const char* command : {"status", "check"}) {
      shown += RunProgram({"kvtier", command, "--runtime-dir", daemon.runtime_dir()}).out +
               RunProgram({"kvtier", command, "--runtime-dir", daemon.runtime_dir(), "--json"}).out;
    }
  };
  TestWorker worker(daemon.runtime_dir(), KiB(4), 4);
  worker.Publish(keys);
  look();
  daemon.Stop(SIGTERM);
  FlipByte(daemon.dir / "ssd/kvtier.data", KiB(8));
  daemon.Start();
  REQUIRE(worker.Restore(keys).valid_length == 2);
  const KeyChain conflicting{std::string(32, 'x') + keys.packed.substr(32)};
  shown += Message(worker.Publish(conflicting).status);
  const Lease held =
      worker.client.Acquire(worker.space, keys, {.request_id = keys.packed.substr(0, 32)});

  const std::string hostile = "\"} 1\nkvtier_planted{a=\"\x1b[2J";
  const auto series_after_names_from = [&](int first) {
    for (int i = first; i < first + 20; ++i) {
      const std::string name = hostile + std::to_string(i);
      Client named({daemon.runtime_dir(), name});
      Must(named.Open({.model = name, .tenant = name, .shape = {Tokens(1)}}));
    }
    return std::ranges::count(Scrape(daemon.Status()).text, '\n');
  };
  const auto at_bound = series_after_names_from(0);
  CHECK(series_after_names_from(20) == at_bound);
  look();
  REQUIRE_THAT(shown, Contains("damaged segment") && Contains("conflicting parent") &&
                          Contains("kvtier_planted"));
  CHECK_THAT(shown, !Contains("\nkvtier_planted") && !Contains("\x1b"));

  absl::AsciiStrToLower(&shown);
  for (size_t position = 0; position < keys.size(); ++position) {
    const std::string_view key = KeySpan(keys)[position];
    for (const std::string& secret : {std::string(key), std::string(AsText(Sha256(key)))}) {
      for (const std::string& form : EncodingsOf(secret))
        CHECK(shown.find(form) == std::string::npos);
    }
  }
}

TEST_CASE("health turns bad while the daemon drains") {
  EmbeddedDaemon daemon(MiB(4), MiB(16));
  daemon.config.metrics = "127.0.0.1:0";
  daemon.Restart();
  const std::string url = daemon.Status().metrics_address() + "/healthz";
  CHECK(HttpGet(url).out == "ok\n");
  daemon.disk.Stall();
  TestWorker(daemon.config.runtime_dir, KiB(4), 1).Publish(ChainNamed(1, 1));
  absl::Status drained;
  std::thread drain([&] { drained = daemon.Drain(); });
  CHECK(Eventually([&] { return HttpGet(url).out == "the daemon is stopping\n"; }));
  CHECK_THAT(HttpGet(url).err, Contains("503"));
  daemon.disk.Resume();
  drain.join();
  Must(drained);
}

TEST_CASE("status shows time by phase and keeps watching through a restart") {
  TestDaemon daemon({"--ram", "1MiB"});
  const bench::Process watch = Must(bench::Process::Start(
      {bench::ProgramPath("kvtier"), "status", "--watch", "--runtime-dir", daemon.runtime_dir()}));
  REQUIRE(Eventually([&] { return watch.out().find("Requests: 0") != std::string::npos; }));
  daemon.Stop(SIGKILL);
  daemon.Start();
  TestWorker worker(daemon.runtime_dir(), KiB(4), 2);
  worker.Publish(ChainNamed(1, 2));
  worker.Restore(ChainNamed(1, 2));
  CHECK(Eventually([&] {
    return watch.out().find("hit rate 100.0%; 32 tokens restored") != std::string::npos;
  }));
  CHECK_THAT(watch.out(), Contains("\nimport") && !Contains("\nverify"));
}

}  // namespace
}  // namespace kvtier
