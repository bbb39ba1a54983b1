#include <malloc.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include <csignal>
#include <cstdlib>
#include <thread>

#include "base/command_line.h"
#include "base/errors.h"
#include "daemon/daemon.h"

namespace kvtier::daemon {
namespace {

constexpr std::chrono::seconds kTimeToClose{5};

// Must run before any thread starts, since threads inherit the signal mask.
sigset_t PrepareProcess() {
  umask(0077);              // Sockets are created private and opened up afterwards.
  mallopt(M_ARENA_MAX, 4);  // Every call has a thread, and each heap arena keeps freed memory.
  if (rlimit files{}; getrlimit(RLIMIT_NOFILE, &files) == 0) {
    files.rlim_cur = files.rlim_max;
    setrlimit(RLIMIT_NOFILE, &files);
  }
  std::signal(SIGPIPE, SIG_IGN);
  sigset_t stop_signals;
  sigemptyset(&stop_signals);
  sigaddset(&stop_signals, SIGTERM);
  sigaddset(&stop_signals, SIGINT);
  pthread_sigmask(SIG_BLOCK, &stop_signals, nullptr);
  return stop_signals;
}

int Main(int argc, char** argv) {
  Command command(
      "kvtierd",
      "Keeps the KV cache of LLM prompts in RAM and on SSD for this machine's workers.\n"
      "Each flag has twins: --min-free is KVTIER_MIN_FREE, and min_free in the file.");
  const char* file_variable = std::getenv("KVTIER_CONFIG");
  std::string file = file_variable == nullptr ? "" : file_variable;
  command.Option("--config", file, "A TOML file of settings");
  std::vector<std::vector<std::string>> flags(Settings().size());
  for (size_t i = 0; i < flags.size(); ++i) {
    const Setting& setting = Settings()[i];
    const std::string suffix =
        setting.default_value.empty() ? "" : fmt::format(" (default: {})", setting.default_value);
    command.Repeated(fmt::format("--{}", setting.name), std::string(setting.value_name), flags[i],
                     std::string(setting.help) + suffix);
  }
  if (const std::optional<int> code = command.Parse(argc, argv)) return *code;
  const absl::StatusOr<Config> config = LoadConfig(flags, file);
  if (!config.ok()) return command.UsageError(config.status());

  const sigset_t stop_signals = PrepareProcess();
  StartLog(config->log_level);
  absl::StatusOr<std::unique_ptr<Daemon>> daemon = Daemon::Start(*config);
  if (!daemon.ok()) return command.Finish(daemon.status());

  int signal = 0;
  sigwait(&stop_signals, &signal);
  Log(Level::kInfo, "stopping: finishing transfers and SSD writes");
  pthread_sigmask(SIG_UNBLOCK, &stop_signals, nullptr);  // A second signal ends it at once.
  std::thread([limit = config->drain_time + kTimeToClose] {
    std::this_thread::sleep_for(limit);
    Log(Level::kError, "stopped without closing the SSD, which does not answer");
    std::_Exit(kExitFailure);
  }).detach();
  if (const absl::Status drained = (*daemon)->Drain(); !drained.ok()) {
    Log(Level::kError, "stopped without finishing the writes: {}", Message(drained));
    std::_Exit(kExitFailure);  // Destructors would wait for the disk.
  }
  daemon->reset();
  Log(Level::kInfo, "stopped");
  return kExitSuccess;
}

}  // namespace
}  // namespace kvtier::daemon

int main(int argc, char** argv) { return kvtier::daemon::Main(argc, argv); }
