#include "daemon/preflight.h"

#include <cstdlib>

#include "base/errors.h"
#include "daemon/runtime_home.h"
#include "daemon/telemetry/metrics_server.h"
#include "daemon/transfer/gpus.h"
#include "daemon/waiting.h"
#include "storage/ssd/directory.h"

namespace kvtier::daemon {

Problems SsdRefusals(const SsdConfig& config, bool mind_locks) {
  Problems problems;
  for (const std::string& directory : config.directories) {
    problems.push_back(UnlessHung(kTimeToLookAtDisk, [=] {
                         return Directory::Refusal(directory, mind_locks);
                       }).value_or(absl::OkStatus()));
  }
  std::erase(problems, absl::OkStatus());
  return problems;
}

Problems StartRefusals(Config& config) {
  const absl::Status home = config.given.at("runtime-dir").refused
                                ? absl::OkStatus()
                                : RuntimeHome::Check(config.runtime_dir);
  // systemd sets MAINPID for a reload, whose file may name another directory.
  const bool reloading = std::getenv("MAINPID") != nullptr;
  const bool running = absl::IsAlreadyExists(home) || reloading;
  Problems problems = SsdRefusals(config.ssd, /*mind_locks=*/!running);
  if (absl::IsAlreadyExists(home)) {
    if (!reloading)
      config.warnings.push_back(fmt::format(
          "a kvtierd is running in {}, and another cannot start there", config.runtime_dir));
  } else if (!running) {
    problems.push_back(home);
    if (config.metrics_required && !config.metrics.empty())
      problems.push_back(MetricsServer::Listen(config.metrics).status());
    problems.push_back(Gpus::Check(config.gpu));
  }
  std::erase(problems, absl::OkStatus());
  // The exit code 2 is for a setting that is wrong on any machine.
  for (absl::Status& problem : problems) problem = absl::FailedPreconditionError(problem.message());
  return problems;
}

}  // namespace kvtier::daemon
