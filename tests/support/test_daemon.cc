#include "tests/support/test_daemon.h"

#include <sys/stat.h>
#include <sys/wait.h>

#include <algorithm>
#include <csignal>
#include <fstream>
#include <mutex>
#include <sstream>

#include "tests/support/checks.h"

namespace kvtier {

TestDaemon::TestDaemon(const std::vector<std::string>& flags)
    : dir(Must(bench::TempDir::Create())) {
  Start(flags);
}

TestDaemon::~TestDaemon() {
  if (std::uncaught_exceptions() > 0 && running_)
    fmt::print(stderr, "The daemon's log:\n{}", process().err());
}

void TestDaemon::Start(std::vector<std::string> flags) {
  flags_ = flags;
  flags.insert(flags.begin(), {"--state-dir", dir / "state"});
  if (std::count(flags.begin(), flags.end(), "--ssd") > 0)
    flags.insert(flags.end(), {"--ssd-dir", dir / "ssd", "--min-free", "0"});
  running_ = Must(bench::DaemonProcess::Start(runtime_dir(), flags));
}

int TestDaemon::Stop(int signal) {
  process().Signal(signal);
  return process().Wait();
}

void TestDaemon::Freeze() {
  process().Signal(SIGSTOP);
  REQUIRE(waitpid(process().pid(), nullptr, WUNTRACED) == process().pid());
}

void TestDaemon::Thaw() { process().Signal(SIGCONT); }

v1::StatusReply TestDaemon::Status() const { return Must(running_->admin.Status()); }
v1::FlushReply TestDaemon::Flush() const { return Must(running_->admin.Flush()); }

EmbeddedDaemon::EmbeddedDaemon(Bytes ram, Bytes ssd)
    : dir(Must(bench::TempDir::Create())), config(Must(daemon::LoadConfig({}, ""))) {
  config.runtime_dir = dir / "run";
  config.state_dir = dir / "state";
  config.ram = ram;
  config.ssd = {.directories = {dir / "ssd"}, .budget = ssd};
  config.metrics.clear();
  static std::once_flag quiet;
  std::call_once(quiet, daemon::StartLog, daemon::Level::kWarning);
  disk.InstallIn(config.ssd);
}

EmbeddedDaemon::~EmbeddedDaemon() { disk.Resume(); }

void EmbeddedDaemon::Restart() { Must(TryRestart()); }

absl::Status EmbeddedDaemon::TryRestart() {
  const absl::Status drained = running_ ? running_->Drain() : absl::OkStatus();
  running_.reset();
  KVTIER_RETURN_IF_ERROR(drained);
  KVTIER_ASSIGN_OR_RETURN(running_, daemon::Daemon::Start(config));
  return absl::OkStatus();
}

Admin EmbeddedDaemon::admin() const { return Must(Admin::Connect(config.runtime_dir)); }
v1::StatusReply EmbeddedDaemon::Status() const { return Must(admin().Status()); }

bench::Process StartProgram(std::vector<std::string> arguments) {
  if (!arguments.front().starts_with('/'))
    arguments.front() = bench::ProgramPath(arguments.front());
  return Must(bench::Process::Start(arguments));
}

Ran RunProgram(std::vector<std::string> arguments) {
  bench::Process process = StartProgram(std::move(arguments));
  const int code = process.Wait();
  return {code, process.out(), process.err()};
}

Bytes DiskUsage(const std::string& dir) {
  const auto usage = [](const std::filesystem::path& path) {
    struct stat info {};
    return stat(path.c_str(), &info) == 0 ? Bytes(info.st_blocks) * S_BLKSIZE : Bytes(0);
  };
  Bytes total = usage(dir);
  for (const auto& entry : std::filesystem::directory_iterator(dir)) total += usage(entry.path());
  return total;
}

void WriteFile(const std::string& path, const std::string& content) {
  std::ofstream(path) << content;
}

std::string ReadFile(const std::string& path) {
  std::ostringstream content;
  content << std::ifstream(path).rdbuf();
  return content.str();
}

void FlipByte(const std::string& path, Bytes offset) {
  std::fstream file(path, std::ios::in | std::ios::out | std::ios::binary);
  const int byte = file.seekg(offset.count()).get();
  REQUIRE(file.seekp(offset.count()).put(static_cast<char>(byte ^ 1)).flush().good());
}

}  // namespace kvtier
