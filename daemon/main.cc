#include <fmt/format.h>
#include <malloc.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include <csignal>
#include <cstdlib>
#include <thread>

#include "absl/strings/str_split.h"
#include "base/command_line.h"
#include "base/errors.h"
#include "base/thread_pool.h"
#include "daemon/daemon.h"
#include "daemon/doctor.h"
#include "daemon/preflight.h"
#include "daemon/reload.h"
#include "daemon/supervisor.h"

namespace kvtier::daemon {
namespace {

constexpr std::chrono::seconds kTimeToClose{5};

struct Arguments {
  absl::StatusOr<Config> Load() const { return LoadConfig(flags, file); }

  std::vector<std::vector<std::string>> flags{Settings().size()};
  std::string file;
  std::string doctor;
  bool check = false;
  bool quiet = false;
};

void Declare(Command& command, Arguments& arguments) {
  if (const char* file = std::getenv("KVTIER_CONFIG")) arguments.file = file;
  command.Option("--config", arguments.file, "A TOML file of settings, read again on SIGHUP");
  command.Flag("--check-config", arguments.check,
               "Print each setting and where it came from, or all that a start would refuse");
  command.Flag("--quiet", arguments.quiet, "With --check-config, print only what is wrong");
  command.Choice("--doctor", arguments.doctor, {"text", "json"}, "Run the checks of kvtier doctor");
  for (size_t i = 0; i < Settings().size(); ++i) {
    const Setting& setting = Settings()[i];
    const std::string suffix =
        setting.default_value.empty() ? "" : fmt::format(" (default: {})", setting.default_value);
    command.Repeated(fmt::format("--{}", setting.name), std::string(setting.value_name),
                     arguments.flags[i], std::string(setting.help) + suffix);
  }
}

sigset_t SetOf(std::initializer_list<int> signals) {
  sigset_t set;
  sigemptyset(&set);
  for (const int signal : signals) sigaddset(&set, signal);
  return set;
}

// Must run before any thread starts, since threads inherit the signal mask.
sigset_t PrepareProcess() {
  umask(0077);              // Sockets are created private and opened up afterwards.
  mallopt(M_ARENA_MAX, 4);  // Every call has a thread, and each heap arena keeps freed memory.
  if (rlimit files{}; getrlimit(RLIMIT_NOFILE, &files) == 0) {
    files.rlim_cur = files.rlim_max;
    setrlimit(RLIMIT_NOFILE, &files);
  }
  std::signal(SIGPIPE, SIG_IGN);
  const sigset_t awaited = SetOf({SIGTERM, SIGINT, SIGHUP});
  pthread_sigmask(SIG_BLOCK, &awaited, nullptr);
  return awaited;
}

void ReportFailure(const Command& command, const absl::Status& problems) {
  for (const absl::string_view line : absl::StrSplit(problems.message(), '\n')) {
    const absl::Status problem(problems.code(), line);
    if (LogIsJournal()) {
      WriteLog(Level::kError, Message(problem));
    } else {
      command.Finish(problem);
    }
  }
}

ExitCode ExitCodeOfBad(const absl::Status& config) {
  return absl::IsInvalidArgument(config) ? kExitUsage : kExitFailure;
}

ExitCode CheckConfig(const Command& command, const Arguments& arguments) {
  Problems problems;
  Config config = ReadConfig(arguments.flags, arguments.file, problems);
  std::ranges::move(StartRefusals(config), std::back_inserter(problems));
  const absl::Status refused = Combined(problems);
  for (const std::string& warning : config.warnings)
    fmt::print(refused.ok() && !arguments.quiet ? stdout : stderr, "# Warning: {}\n",
               OneLine(warning));
  if (!refused.ok()) {
    ReportFailure(command, refused);
    return ExitCodeOfBad(refused);
  }
  if (arguments.quiet) return kExitSuccess;
  if (arguments.file.empty())
    fmt::print("# No file was read. The service's is --config /etc/kvtier/kvtier.toml\n");
  fmt::print("{}", DescribeConfig(config));
  return kExitSuccess;
}

ExitCode RunDoctor(const Arguments& arguments) {
  Problems problems;
  Config config = ReadConfig(arguments.flags, arguments.file, problems);
  config.file = arguments.file;
  const std::vector<Diagnosis> found = Diagnose(std::move(config), std::move(problems));
  fmt::print("{}", arguments.doctor == "json" ? DiagnosesAsJson(found) : DiagnosesAsText(found));
  return std::ranges::count(found, Diagnosis::kFail, &Diagnosis::verdict) == 0 ? kExitSuccess
                                                                               : kExitFailure;
}

// Exits by itself if the SSD keeps it from ending in time.
void Stop(Daemon& daemon, Supervisor& supervisor) {
  const Duration limit = daemon.reloader().drain_time() + kTimeToClose;
  supervisor.Stopping(limit + kTimeToClose);
  Log(Level::kInfo, "stopping: finishing transfers and SSD writes");
  const sigset_t stop_signals = SetOf({SIGTERM, SIGINT});
  pthread_sigmask(SIG_UNBLOCK, &stop_signals, nullptr);  // A second signal ends it at once.
  std::thread([limit] {
    std::this_thread::sleep_for(limit);
    Log(Level::kError, "stopped without closing the SSD, which does not answer");
    std::_Exit(kExitFailure);
  }).detach();
  if (const absl::Status drained = daemon.Drain(); !drained.ok()) {
    Log(Level::kError, "stopped without finishing the writes: {}", Message(drained));
    std::_Exit(kExitFailure);  // Destructors would wait for the disk.
  }
}

ExitCode Serve(const Command& command, const Arguments& arguments) {
  const sigset_t awaited = PrepareProcess();
  std::unique_ptr<Daemon> daemon;  // Outlives the threads that use it.
  Supervisor supervisor;
  const absl::StatusOr<Config> config = arguments.Load();
  if (config.ok()) SetLogLevel(config->log_level);
  auto started = config.ok() ? Daemon::Start(*config) : config.status();
  if (!started.ok()) {
    supervisor.Failed(InOneLine(started.status()));
    ReportFailure(command, started.status());
    return config.ok() ? kExitFailure : ExitCodeOfBad(config.status());
  }
  daemon = *std::move(started);
  supervisor.Serving(*daemon);

  // A reload can wait for the disk, and a stop must not wait for that.
  ThreadPool reloads("kvtier-reload", 1);
  for (int signal = 0; sigwait(&awaited, &signal) == 0 && signal == SIGHUP;) {
    reloads.Post([&] {
      supervisor.Reloading();
      daemon->reloader().Reload();
      supervisor.Reloaded(*daemon);
    });
  }
  Stop(*daemon, supervisor);
  const absl::Status gpus = daemon->CheckGpus();
  if (!gpus.ok()) ReportFailure(command, gpus);
  return gpus.ok() ? kExitSuccess : kExitFailure;
}

int Main(int argc, char** argv) {
  Command command(
      "kvtierd",
      "Keeps the KV cache of LLM prompts in RAM and on SSD for this machine's workers.\n"
      "Each setting has twins: --min-free is KVTIER_MIN_FREE, and min_free in the file.");
  Arguments arguments;
  Declare(command, arguments);
  if (const std::optional<int> code = command.Parse(argc, argv)) return *code;
  if (arguments.quiet && !arguments.check)
    return command.UsageError(Invalid("--quiet is for --check-config; try --log-level warning"));
  StartLog(Level::kInfo);
  if (arguments.check) return CheckConfig(command, arguments);
  if (!arguments.doctor.empty()) return RunDoctor(arguments);
  const ExitCode code = Serve(command, arguments);
  if (code == kExitSuccess) Log(Level::kInfo, "stopped");
  return code;
}

}  // namespace
}  // namespace kvtier::daemon

int main(int argc, char** argv) { return kvtier::daemon::Main(argc, argv); }
