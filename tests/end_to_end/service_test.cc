// kvtierd as systemd sees it, and the unit that it runs under.
#include <fcntl.h>
#include <fmt/format.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include <csignal>
#include <future>
#include <set>

#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "daemon/transfer/driver.h"
#include "tests/support/programs.h"
#include "tests/support/scrape.h"
#include "tests/support/test_worker.h"

namespace kvtier {
namespace {

using Catch::Contains;
using std::chrono::milliseconds;
using std::chrono::seconds;
using Words = std::vector<std::string>;

constexpr const char* kUnit = KVTIER_SOURCE_DIR "/deploy/systemd/kvtier.service";
constexpr const char* kAnalyze = "/usr/bin/systemd-analyze";

// Stands in for systemd: it gives the daemon a file, a notify socket, a watchdog and a journal.
class Service {
 public:
  Service() {
    sockaddr_un address{.sun_family = AF_UNIX};
    (dir / "notify").copy(address.sun_path, sizeof address.sun_path - 1);
    REQUIRE(bind(notify_.get(), reinterpret_cast<sockaddr*>(&address), sizeof address) == 0);
  }

  // `settings` begin on line 1.
  void Configure(const std::string& settings) const {
    WriteFile(file(), fmt::format("{}\nruntime_dir = '{}'\nssd_dir = '{}'\npolicy = 'lru'\n"
                                  "metrics = '127.0.0.1:0'\nstate_dir = '{}'\n",
                                  settings, runtime_dir(), dir / "ssd", dir / "state"));
  }

  void Launch(const std::string& settings, const Words& wrapper = {}) {
    Configure(settings);
    Words command = {"/bin/sh",
                     "-c",
                     R"(exec env JOURNAL_STREAM=$(stat -L -c %d:%i /proc/$$/fd/2) "$@")",
                     "sh",
                     "NOTIFY_SOCKET=" + dir / "notify",
                     "WATCHDOG_USEC=400000"};
    command.insert(command.end(), wrapper.begin(), wrapper.end());
    command.insert(command.end(), {bench::ProgramPath("kvtierd"), "--config", file()});
    process = StartProgram(command);
  }

  // Empty if none comes.
  std::string Next(Duration patience = seconds(30)) const {
    if (!WaitReadable(notify_.get(), Clock::now() + patience)) return "";
    std::string message(8192, '\0');
    message.resize(recv(notify_.get(), message.data(), message.size(), 0));
    return message;
  }

  // Skips the messages before it.
  std::string Await(const std::string& words) const {
    std::string message;
    const bool came = Eventually([&] { return (message = Next()).find(words) != message.npos; });
    CAPTURE(words, process->err());
    REQUIRE(came);
    return message;
  }

  // Returns the message that ends it.
  std::string Reload(const std::string& settings) const {
    Configure(settings);
    process->Signal(SIGHUP);
    CHECK_THAT(Await("RELOADING=1"), Contains("\nMONOTONIC_USEC="));
    return Await("READY=1");
  }

  Admin admin() const { return Must(Admin::Connect(runtime_dir())); }
  v1::SsdStatus Ssd() const { return Must(admin().Status()).ssd(); }
  std::string file() const { return dir / "kvtier.toml"; }
  std::string runtime_dir() const { return dir / "run"; }

  const bench::TempDir dir = Must(bench::TempDir::Create());
  std::optional<bench::Process> process;

 private:
  const UniqueFd notify_{socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0)};
};

std::string Sized(const std::string& ssd = "64MiB", const std::string& more = "") {
  return fmt::format("ssd = '{}'\nram = '4MiB'\nmin_free = 0\n{}", ssd, more);
}

TEST_CASE("the service is ready when it serves and stops with its writes durable") {
  Service service;
  service.Launch(Sized("64MiB", "drain_seconds = 100"));
  CHECK_THAT(service.Await("READY=1"), Contains("STATUS=serving: RAM 0 B of 4 MiB, SSD 0 B of"));
  const KeyChain keys = ChainNamed(1, 16);
  TestWorker worker(service.runtime_dir(), KiB(64), 16);
  CHECK(worker.Publish(keys).Count(Outcome::kStored) == 16);
  CHECK(worker.Restore(keys).valid_length == 16);
  service.Await("1 requests, 100.0% of their tokens restored");

  service.process->Signal(SIGTERM);
  CHECK_THAT(service.Await("STOPPING=1"), Contains("EXTEND_TIMEOUT_USEC=110000000"));
  CHECK(service.process->Wait() == 0);
  CHECK(service.Next(Duration()).empty());
  CHECK_THAT(service.process->err(), Contains("\n<6>serving in") && Contains("\n<6>stopped\n"));

  service.Launch(Sized());
  CHECK_THAT(service.Await("READY=1"), Contains("SSD 1 MiB of"));
  CHECK(worker.Restore(keys).valid_length == 16);
}

TEST_CASE("a start that stands still is neither ready nor given more time") {
  Service service;
  const std::string pipe = service.dir / "pipe";
  REQUIRE(mkfifo(pipe.c_str(), 0600) == 0);  // Opening it waits.
  service.Launch(Sized(), {"/bin/sh", "-c", R"(exec "$1" --config "$0")", pipe});
  CHECK_THAT(service.Next(), Contains("STATUS=starting\nEXTEND_TIMEOUT_USEC="));
  REQUIRE(Eventually([&] {
    const std::string message = service.Next(milliseconds(1200));
    CHECK_THAT(message, !Contains("READY") && !Contains("WATCHDOG"));
    return message.empty();
  }));
  WriteFile(pipe, ReadFile(service.file()));
  service.Await("READY=1");
}

TEST_CASE("a hung disk does not keep the service from starting and is used once it answers") {
  Service service;
  const std::string manifest = service.dir / "ssd/kvtier.manifest";
  std::filesystem::create_directory(service.dir / "ssd");
  REQUIRE(mkfifo(manifest.c_str(), 0600) == 0);  // Opening it waits, like a hung disk.
  service.Launch(Sized());
  CHECK_THAT(service.Await("READY=1"), Contains("the SSD tier is out_of_service"));
  TestWorker worker(service.runtime_dir(), KiB(64), 4);
  CHECK(worker.Publish(ChainNamed(1, 4)).Count(Outcome::kStored) == 4);
  CHECK(worker.Restore(ChainNamed(1, 4)).valid_length == 4);
  const Ran health = HttpGet(Must(service.admin().Status()).metrics_address() + "/healthz");
  CHECK(health.code == 0);
  CHECK_THAT(health.out, Catch::StartsWith("degraded: the SSD tier is out_of_service"));

  std::filesystem::rename(manifest, service.dir / "fifo");
  WriteFile(service.dir / "fifo", "");
  REQUIRE(Eventually([&] { return service.Ssd().state() == "in_service"; }));
  CHECK(Must(service.admin().Flush()).ssd_segments() == 4);
}

TEST_CASE("a bad file stops the start with its cause and the code that prevents a restart") {
  Service service;
  service.Launch("rma = '1GiB'");
  CHECK_THAT(service.Await("kvtier.toml:1"), Contains("STATUS=") && Contains("did you mean ram?"));
  CHECK_THAT(ReadFile(kUnit),
             Contains(fmt::format("\nRestartPreventExitStatus={}\n", service.process->Wait())));
  CHECK_THAT(service.process->err(), Catch::StartsWith("<3>" + service.file() + ":1"));
}

TEST_CASE("the watchdog goes hungry while workers cannot reach the daemon") {
  Service service;
  service.Launch(Sized());
  for (const std::string socket : {"cache.sock", "memory.sock"}) {
    service.Await("WATCHDOG=1");
    const std::string path = service.runtime_dir() + "/" + socket;
    // The daemon would make the socket again, but cannot remove a directory that is not empty.
    const std::string obstacle = service.dir / socket;
    std::filesystem::create_directories(obstacle + "/content");
    REQUIRE(renameat2(AT_FDCWD, obstacle.c_str(), AT_FDCWD, path.c_str(), RENAME_EXCHANGE) == 0);
    service.Await("STATUS=not answering: " + socket);
    for (int i = 0; i < 3; ++i)
      CHECK_THAT(service.Next(), Contains("not") && !Contains("WATCHDOG"));
    std::filesystem::remove(path + "/content");
  }
  CHECK_THAT(service.Await("WATCHDOG=1"), Contains("STATUS=serving"));
  CHECK_THAT(service.process->err(), Contains("\n<3>not answering: "));
}

TEST_CASE("a stuck core or stuck copy threads fail the liveness check and a hung SSD does not") {
  EmbeddedDaemon embedded(MiB(4), MiB(64));
  embedded.config.policy.kind = PolicyKind::kLru;
  embedded.config.ssd_timeout = milliseconds(100);
  const auto running = Must(daemon::Daemon::Start(embedded.config));
  std::promise<void> release;
  const auto block = [released = release.get_future().share()] { released.wait(); };
  std::jthread holder;

  SECTION("the core") {
    std::promise<void> holding;
    holder = std::jthread([&] {
      running->driver().Run([&](daemon::Cache& /*cache*/) {
        holding.set_value();
        block();
      });
    });
    holding.get_future().wait();
    CHECK_THAT(running->CheckAlive(Clock::now() + milliseconds(200)),
               IsError(Code::kDeadlineExceeded, "cache.sock"));
    release.set_value();
    holder.join();
  }
  SECTION("the copy threads") {
    for (size_t i = 0; i < UsableCpus(); ++i) running->driver().copy_threads().On(0).Post(block);
    CHECK(Eventually([&] {
      return IsError(Code::kDeadlineExceeded, "copy threads")
          .match(running->CheckAlive(Clock::now() + milliseconds(200)));
    }));
    release.set_value();
  }
  SECTION("the SSD") {
    embedded.disk.Stall();
    TestWorker(embedded.config.runtime_dir, KiB(64), 4).Publish(ChainNamed(1, 4));
    CHECK(Eventually([&] { return Contains("is out_of_service").match(running->Summary()); }));
    CHECK(running->CheckAlive(Clock::now() + seconds(30)) == absl::OkStatus());
    embedded.disk.Resume();
  }
  Must(running->CheckAlive(Clock::now() + seconds(30)));
}

TEST_CASE("a reload applies the live settings and names those that need a restart") {
  Service service;
  service.Launch(Sized());
  service.Await("READY=1");
  TestWorker worker(service.runtime_dir(), MiB(1), 4);
  for (uint32_t name = 1; name <= 6; ++name) Must(worker.Publish(ChainNamed(name, 4)).status);
  Must(service.admin().Flush());

  const std::string changed =
      "ssd = '16MiB'\nram = '8MiB'\nmin_free = '1MiB'\ncheck_hit_percent = 77\ndrain_seconds = 7\n"
      "io_uring = 'on'\n";
  CHECK_THAT(service.Reload(changed), Catch::EndsWith("; restart to apply ram"));
  CHECK(service.Ssd().budget_bytes() == MiB(16).count());
  CHECK(service.Ssd().min_free_bytes() == MiB(1).count());
  CHECK(Eventually([&] { return DiskUsage(service.dir / "ssd") <= MiB(16); }));
  CHECK(Must(service.admin().Check()).findings().rbegin()->limit() == 0.77);
  CHECK(worker.Restore(ChainNamed(6, 4)).valid_length == 4);
  CHECK_THAT(service.process->err(), Contains("<6>reloaded: applied ssd, min_free") &&
                                         Contains("<4>restart to apply ram\n"));

  v1::SetLimitsRequest by_hand;
  by_hand.set_ssd_bytes(MiB(32).count());
  Must(service.admin().SetLimits(by_hand));
  const std::string same_but_quiet =
      absl::StrReplaceAll(changed, {{"16MiB", "16m"}, {"8MiB", "4096KiB"}}) + "log_level = 'error'";
  CHECK_THAT(service.Reload(same_but_quiet), !Contains("restart"));
  CHECK(service.Ssd().budget_bytes() == MiB(32).count());
  service.process->Signal(SIGTERM);
  CHECK_THAT(service.Await("STOPPING=1"), Contains("EXTEND_TIMEOUT_USEC=17000000"));
  CHECK(service.process->Wait() == 0);
  CHECK_THAT(service.process->err(), !Contains("stopping"));
}

TEST_CASE("a bad reload changes nothing and says so until a good one") {
  Service service;
  service.Launch(Sized());
  service.Await("READY=1");
  Must(TestWorker(service.runtime_dir(), MiB(1), 8).Publish(ChainNamed(1, 8)).status);
  Must(service.admin().Pin({}));

  const std::string also = "check_hit_percent = 77\n";
  for (const auto& [settings, cause] : std::vector<std::pair<std::string, std::string>>{
           {Sized("32MiB", also + "io_uring = 'maybe'"), "kvtier.toml:5: io_uring"},
           {Sized("900TiB", also), "kvtier.toml:1: ssd 900 TiB is more than"},
           {Sized("8MiB", also), "that are pinned"}}) {
    CHECK_THAT(service.Reload(settings), Contains("the old settings stay") && Contains(cause));
    CHECK(service.Ssd().budget_bytes() == MiB(64).count());
    CHECK(Must(service.admin().Check()).findings().rbegin()->limit() == 0.3);
  }
  CHECK_THAT(service.Await("WATCHDOG=1"), Contains("reload failed"));
  CHECK_THAT(service.process->err(), Contains("\n<3>reload failed"));
  CHECK_THAT(service.Reload(Sized("64MiB", "# mended")), !Contains("failed"));
}

TEST_CASE("kvtier reload says what it did, and status and metrics show what it left undone") {
  Service service;
  service.Launch(Sized());
  service.Await("READY=1");
  const Words reload = {"kvtier", "reload", "--runtime-dir", service.runtime_dir()};
  const auto check_undone = [&](int failed, int awaiting_restart) {
    const Scrape scrape(Must(service.admin().Status()));
    CHECK(scrape.Sum("reload_failed") == failed);
    CHECK(scrape.Sum("settings_awaiting_restart") == awaiting_restart);
    const std::string text =
        RunProgram({"kvtier", "status", "--runtime-dir", service.runtime_dir()}).out;
    CHECK(Contains("reload failed").match(text) == (failed > 0));
    CHECK(Contains("Restart the daemon to apply io_uring.").match(text) == (awaiting_restart > 0));
  };
  check_undone(0, 0);
  CHECK(RunProgram(reload).out == "No setting has changed.\n");

  service.Configure(Sized("32MiB", "io_uring = false"));
  CHECK(RunProgram(reload).out == "Applied ssd.\nRestart the daemon to apply io_uring.\n");
  CHECK(service.Ssd().budget_bytes() == MiB(32).count());
  check_undone(0, 1);

  service.Configure(Sized("16MiB", "io_uring = 'maybe'"));
  CheckRefused(reload, 1, "kvtier.toml:4: io_uring");
  CHECK(service.Ssd().budget_bytes() == MiB(32).count());
  check_undone(1, 1);

  service.Configure(Sized("32MiB"));
  CHECK(RunProgram(reload).code == 0);
  check_undone(0, 0);
}

TEST_CASE("text with line breaks forges neither a journal line nor a notification") {
  Service service;
  const std::string directory = service.dir / "a\n<0>forged\nREADY=1";
  std::filesystem::create_directory(directory);
  WriteFile(directory + "/other", "");  // An empty directory would wait for a disk to be mounted.
  service.Launch(Sized(), {"KVTIER_SSD_DIR=" + directory, "KVTIER_SSD=900TiB"});
  CHECK_THAT(service.Await("forged"), !Contains("\n"));
  CHECK(service.process->Wait() == 1);
  CHECK_THAT(service.process->err(), Contains("\\x0a<0>forged") && !Contains("\n<0>"));
  CHECK(daemon::OneLine(std::string(100'000, 'x')).size() < 5000);
}

TEST_CASE("the unit verifies cleanly and its exposure is 3.0 at most") {
  const auto dir = Must(bench::TempDir::Create());
  WriteFile(
      dir / "kvtier.service",
      absl::StrReplaceAll(ReadFile(kUnit), {{"/usr/bin/kvtierd", bench::ProgramPath("kvtierd")}}));
  const Ran verified = RunProgram({kAnalyze, "verify", "--man=no", dir / "kvtier.service"});
  CHECK(verified.code == 0);
  CHECK((verified.out + verified.err).empty());
  const Ran scored = RunProgram({kAnalyze, "security", "--offline=true", "--threshold=30", kUnit});
  CHECK(scored.code == 0);
  CHECK_THAT(scored.out, Contains("Overall exposure level"));
}

// A sanitizer makes calls of its own.
#if !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)

// The values of the unit's lines with this key.
Words UnitValues(const std::string& key) {
  Words values;
  for (const std::string& line : Words(absl::StrSplit(ReadFile(kUnit), '\n'))) {
    if (line.starts_with(key + "=")) values.push_back(line.substr(key.size() + 1));
  }
  return values;
}

std::set<std::string> AllowedCalls() {
  std::map<std::string, Words> groups;
  std::string group;
  const std::string listing = RunProgram({kAnalyze, "syscall-filter"}).out;
  for (const std::string& line : Words(absl::StrSplit(listing, '\n'))) {
    if (!line.starts_with(' ')) group = line;
    if (line.starts_with("    ") && line[4] != '#') groups[group].push_back(line.substr(4));
  }
  std::set<std::string> allowed;
  for (const std::string& filter : UnitValues("SystemCallFilter")) {
    const bool denies = filter.starts_with('~');
    for (Words open = absl::StrSplit(filter.substr(denies ? 1 : 0), ' '); !open.empty();) {
      const std::string name = open.back();
      open.pop_back();
      if (name.starts_with('@')) {
        open.insert(open.end(), groups.at(name).begin(), groups.at(name).end());
      } else if (denies) {
        allowed.erase(name);
      } else {
        allowed.insert(name);
      }
    }
  }
  return allowed;
}

TEST_CASE("the unit's filters allow every system call that the daemon makes") {
  const bool io_uring = GENERATE(true, false);
  const std::string mode = fmt::format("io_uring = {0}\ndirect_io = {0}", io_uring);
  Service service;
  const std::string trace = service.dir / "trace";
  // With -D the daemon stays this process's child.
  service.Launch(Sized("64MiB", mode), {"strace", "-D", "-f", "-qq", "-o", trace});
  service.Await("READY=1");
  TestWorker worker(service.runtime_dir(), MiB(1), 12);
  for (const Path path : {Path::kRegion, Path::kPrivate, Path::kInline}) {
    const KeyChain keys = ChainNamed(static_cast<uint32_t>(path), 12);
    Must(worker.Publish(keys, path).status);
    Must(service.admin().Flush());
    CHECK(worker.Restore(keys, path).valid_length > 4);  // More than RAM holds.
  }
  CHECK(Scrape(Must(service.admin().Status())).Sum("workers") == 1);
  service.Reload(Sized("16MiB", mode));
  Must(service.admin().Invalidate("test"));
  service.Await("WATCHDOG=1");
  service.process->Signal(SIGTERM);
  service.Await("STOPPING=1");
  CHECK(service.process->Wait() == 0);
  REQUIRE(Eventually([&] { return Contains("exit_group(0").match(ReadFile(trace)); }));

  std::set<std::string> allowed = AllowedCalls();
  REQUIRE_FALSE(allowed.contains("setuid"));
  if (geteuid() == 0) allowed.insert("fchown");  // SQLite's, as root only.
  const Words families = absl::StrSplit(UnitValues("RestrictAddressFamilies").at(0), ' ');
  std::set<std::string> made;
  Words forbidden;
  for (const std::string& line : Words(absl::StrSplit(ReadFile(trace), '\n'))) {
    const Words words = absl::StrSplit(line, absl::ByAnyChar(" (,"), absl::SkipEmpty());
    if (words.size() < 3 || std::islower(words[1][0]) == 0) continue;  // No call begins here.
    const std::string& call = *made.insert(words[1]).first;
    const bool makes_code = (call == "mprotect" && Contains("PROT_EXEC").match(line)) ||
                            (call == "mmap" && Contains("PROT_WRITE|PROT_EXEC").match(line));
    if (!allowed.contains(call) || makes_code ||
        (call == "socket" && std::ranges::count(families, words[2]) == 0))
      forbidden.push_back(line);
  }
  CAPTURE(forbidden);
  CHECK(forbidden.empty());
  CHECK(made.contains("io_uring_setup") == io_uring);
  for (const char* call : {"memfd_create", "pidfd_open", "fallocate", "fdatasync", "socket"})
    CHECK(made.contains(call));
}

#endif

}  // namespace
}  // namespace kvtier
