#include "daemon/daemon.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <filesystem>
#include <future>

#include "base/errors.h"
#include "base/runtime_dir.h"
#include "base/size_text.h"
#include "base/text.h"
#include "daemon/reload.h"
#include "daemon/rpc/admin_calls.h"
#include "daemon/rpc/grpc_servers.h"
#include "daemon/rpc/memory_server.h"
#include "daemon/telemetry/metrics_server.h"

namespace kvtier::daemon {
namespace {

constexpr std::chrono::seconds kTimeForRunningTransfers{5};

absl::StatusOr<UniqueFd> LockRuntimeDir(const std::string& dir) {
  namespace fs = std::filesystem;
  std::error_code error;
  if (fs::create_directories(dir, error)) fs::permissions(dir, fs::perms{0750}, error);
  if (error) return SystemError(error.value(), "cannot create --runtime-dir {}", dir);
  if (struct stat info{}; stat(dir.c_str(), &info) == 0 && geteuid() != 0 && info.st_uid != 0 &&
                          info.st_uid != geteuid()) {
    return Error(
        Code::kPermissionDenied,
        "--runtime-dir {} belongs to another user, who could replace the sockets; choose another",
        dir);
  }
  UniqueFd lock(
      open((dir + "/kvtierd.lock").c_str(), O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0600));
  if (lock.valid() && flock(lock.get(), LOCK_EX | LOCK_NB) == 0) return lock;
  if (errno != EWOULDBLOCK) return SystemError(errno, "cannot lock --runtime-dir {}", dir);
  return Error(
      Code::kFailedPrecondition,
      "--runtime-dir {} is held by another kvtierd; stop that daemon or choose another directory",
      dir);
}

}  // namespace

Daemon::Daemon() = default;

Daemon::~Daemon() { StopServers(); }

absl::StatusOr<std::unique_ptr<Daemon>> Daemon::Start(const Config& config) {
  std::unique_ptr<Daemon> daemon(new Daemon());
  daemon->facts_ = std::make_unique<DaemonFacts>(DaemonFacts{config, Clock::now()});
  KVTIER_ASSIGN_OR_RETURN(daemon->runtime_lock_, LockRuntimeDir(config.runtime_dir));
  // Opening the tiers can shrink the store, so whatever else may be refused comes first.
  KVTIER_RETURN_IF_ERROR(daemon->StartMetrics());
  KVTIER_ASSIGN_OR_RETURN(daemon->driver_, Driver::Open(config));
  daemon->upkeep_ = std::make_unique<Upkeep>(*daemon->driver_);
  daemon->reloader_ = std::make_unique<Reloader>(config, *daemon->driver_, *daemon->upkeep_);
  KVTIER_ASSIGN_OR_RETURN(daemon->memory_,
                          MemoryServer::Start(SocketPath(config.runtime_dir, kMemorySocket),
                                              *daemon->driver_, config.arena_view));
  KVTIER_ASSIGN_OR_RETURN(daemon->grpc_,
                          GrpcServers::Start(*daemon->driver_, *daemon->upkeep_, *daemon->facts_));

  if (Driver* driver = daemon->driver_.get(); daemon->metrics_) {
    daemon->metrics_->Serve([driver] { return driver->TakeSnapshot(); },
                            [driver] { return driver->Health(); });
  }

  if (!config.warning.empty()) WriteLog(Level::kWarning, config.warning);
  const CacheStatus cache = daemon->driver_->CacheNow();
  const std::string ssd =
      config.ssd.directories.empty()
          ? "no SSD tier"
          : fmt::format("SSD {} with {} segments recovered", FormatSize(config.ssd.budget),
                        cache.counters.tiers[Tier::kSsd].segments);
  Log(Level::kInfo, "serving in {}: RAM {}, {}, policy {}", config.runtime_dir,
      FormatSize(config.ram), ssd, Name(config.policy.kind));
  return daemon;
}

absl::Status Daemon::StartMetrics() {
  const Config& config = facts_->config;
  if (config.metrics.empty()) return absl::OkStatus();
  auto server = MetricsServer::Listen(config.metrics);
  if (!server.ok()) {
    if (config.metrics_required) return server.status();
    Log(Level::kWarning, "serving without metrics: {}", Message(server.status()));
    return absl::OkStatus();
  }
  metrics_ = *std::move(server);
  facts_->metrics_address = metrics_->address();
  Log(Level::kInfo, "metrics at http://{}/metrics", metrics_->address());
  return absl::OkStatus();
}

absl::Status Daemon::CheckAlive(Time deadline) {
  const std::string& dir = facts_->config.runtime_dir;
  KVTIER_RETURN_IF_ERROR(
      Within(kCacheSocket, GrpcServers::Ping(SocketPath(dir, kCacheSocket), deadline)));
  KVTIER_RETURN_IF_ERROR(
      Within(kMemorySocket, MemoryServer::Ping(SocketPath(dir, kMemorySocket), deadline)));
  std::promise<void> promise;
  const std::future<void> ran = promise.get_future();
  driver_->copy_threads().Post([promise = std::move(promise)]() mutable { promise.set_value(); });
  if (ran.wait_until(deadline) != std::future_status::ready)
    return absl::DeadlineExceededError("the copy threads take no work");
  return driver_->Health();
}

absl::Status Daemon::CheckGpus() const { return driver_->gpus().Health(); }

std::string Daemon::Summary() const {
  const CacheStatus cache = driver_->CacheNow();
  std::string text = "serving: ";
  for (const auto& [tier, name] :
       {std::pair{Tier::kGpu, "GPU"}, {Tier::kRam, "RAM"}, {Tier::kSsd, "SSD"}}) {
    if (cache.capacity[tier] == Bytes(0)) continue;
    text += fmt::format("{} {} of {}, ", name, FormatSize(cache.used[tier]),
                        FormatSize(cache.capacity[tier]));
  }
  text += fmt::format("{} requests", cache.counters.requests);
  if (const Tokens requested = cache.counters.requested_tokens; requested > Tokens(0)) {
    text += fmt::format(", {} of their tokens restored",
                        Percent(cache.counters.restored_tokens.count(), requested.count()));
  }
  if (cache.ssd_condition == SsdCondition::kInService) return text;
  return fmt::format("{}; the SSD tier is {}: {}", text, Name(cache.ssd_condition),
                     Message(cache.ssd_reason));
}

void Daemon::StopServers() {
  const bool listening = memory_ != nullptr;
  grpc_.reset();
  memory_.reset();
  if (!listening) return;
  for (const std::string_view socket : {kCacheSocket, kAdminSocket, kMemorySocket}) {
    unlink(SocketPath(facts_->config.runtime_dir, socket).c_str());
  }
}

absl::Status Daemon::Drain() {
  const Duration time = reloader_->drain_time();
  const Time deadline = Clock::now() + time;
  grpc_->ReportStopping();
  driver_->Quiesce(Clock::now() + std::min<Duration>(time / 2, kTimeForRunningTransfers));
  StopServers();
  return driver_->Flush([deadline] { return Clock::now() >= deadline; });
}

}  // namespace kvtier::daemon
