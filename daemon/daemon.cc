#include "daemon/daemon.h"

#include <future>

#include "base/errors.h"
#include "base/runtime_dir.h"
#include "base/size_text.h"
#include "base/text.h"
#include "daemon/ledger.h"
#include "daemon/preflight.h"
#include "daemon/reload.h"
#include "daemon/remote/remote.h"
#include "daemon/rpc/admin_calls.h"
#include "daemon/rpc/grpc_servers.h"
#include "daemon/rpc/memory_server.h"
#include "daemon/runtime_home.h"
#include "daemon/telemetry/metrics_server.h"
#include "daemon/transfer/ssd_shares.h"
#include "daemon/transfer/store_keeper.h"
#include "daemon/transfer/store_runner.h"
#include "daemon/waiting.h"

namespace kvtier::daemon {
namespace {

constexpr std::chrono::seconds kTimeForRunningTransfers{5};
constexpr std::chrono::seconds kTimeForUploads{5};
// The start goes on without a store once opening it has stood still for this long.
constexpr std::chrono::seconds kLongestWaitForSsd{10};

}  // namespace

Daemon::Daemon() = default;

Daemon::~Daemon() { StopServers(); }

absl::StatusOr<std::unique_ptr<Daemon>> Daemon::Start(const Config& config) {
  std::unique_ptr<Daemon> daemon(new Daemon());
  daemon->facts_ = std::make_unique<DaemonFacts>(DaemonFacts{config, Clock::now()});
  KVTIER_ASSIGN_OR_RETURN(daemon->home_, RuntimeHome::Claim(config.runtime_dir));
  // Opening the tiers can shrink the stores, so whatever else may be refused comes first.
  KVTIER_RETURN_IF_ERROR(daemon->StartMetrics());
  if (config.remote.address) {
    KVTIER_ASSIGN_OR_RETURN(daemon->remote_, Remote::Open(config.remote));
  }
  KVTIER_RETURN_IF_ERROR(Combined(SsdRefusals(config.ssd, /*mind_locks=*/true)));
  KVTIER_ASSIGN_OR_RETURN(daemon->driver_, Driver::Open(config));
  for (const std::string& warning : config.warnings) WriteLog(Level::kWarning, warning);
  Remote* remote = daemon->facts_->remote = daemon->remote_.get();
  if (remote != nullptr) KVTIER_RETURN_IF_ERROR(remote->Start(*daemon->driver_));
  const auto may_open = [remote] {
    return remote != nullptr ? remote->MayOpenSsd() : absl::OkStatus();
  };
  if (SsdShares* shares = daemon->driver_->shares()) {
    shares->BeginOpening();  // So that the keepers leave the first shares to Settle.
    for (const auto& store : daemon->driver_->stores())
      daemon->store_keepers_.push_back(
          std::make_unique<StoreKeeper>(*daemon->driver_, *store, config.ssd, may_open));
    for (const auto& keeper : daemon->store_keepers_) keeper->AwaitFirstTry(kLongestWaitForSsd);
    const Time deadline = Clock::now() + kLongestWaitForSsd;
    shares->Settle([deadline] { return Clock::now() >= deadline; });
    shares->EndOpening(/*opened=*/false);
  }
  daemon->upkeep_ = std::make_unique<Upkeep>(*daemon->driver_);
  daemon->reloader_ =
      std::make_unique<Reloader>(daemon->facts_->config, *daemon->driver_, *daemon->upkeep_);
  RuntimeHome& home = *daemon->home_;
  KVTIER_RETURN_IF_ERROR(home.Listen());
  daemon->memory_ =
      std::make_unique<MemoryServer>(home.memory(), *daemon->driver_, config.arena_view);
  KVTIER_ASSIGN_OR_RETURN(
      daemon->grpc_, GrpcServers::Start(home.cache(), home.admin(), *daemon->driver_,
                                        *daemon->upkeep_, *daemon->reloader_, *daemon->facts_));
  if (Daemon* self = daemon.get(); daemon->metrics_) {
    daemon->metrics_->Serve(
        [self] {
          Snapshot snapshot = self->driver_->TakeSnapshot();
          snapshot.reload = self->reloader_->latest();
          if (self->remote_) snapshot.remote = self->remote_->Status();
          return snapshot;
        },
        [self] { return self->Health(); });
  }

  const CacheStatus cache = daemon->driver_->CacheNow();
  const std::string ssd = config.ssd.directories.empty()
                              ? "no SSD tier"
                              : fmt::format("SSD {} with {} segments recovered",
                                            FormatSize(daemon->driver_->shares()->total()),
                                            cache.counters.tiers[Tier::kSsd].segments);
  const size_t nodes = config.numa_nodes.size();
  if (remote != nullptr) Log(Level::kInfo, "sharing through {}", config.remote.address->text);
  Log(Level::kInfo, "serving in {}: RAM {}{}, {}, policy {}", config.runtime_dir,
      FormatSize(config.ram), nodes > 1 ? fmt::format(" on {} NUMA nodes", nodes) : "", ssd,
      Name(config.policy.kind));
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
  for (size_t node = 0; node < driver_->copy_threads().nodes(); ++node) {
    std::promise<void> promise;
    const std::future<void> ran = promise.get_future();
    driver_->copy_threads().On(node).Post(
        [promise = std::move(promise)]() mutable { promise.set_value(); });
    if (ran.wait_until(deadline) != std::future_status::ready)
      return absl::DeadlineExceededError("the copy threads take no work");
  }
  return driver_->Health();
}

absl::StatusOr<std::string> Daemon::Health() const {
  KVTIER_RETURN_IF_ERROR(driver_->Health());
  KVTIER_RETURN_IF_ERROR(home_->health());
  std::string text;
  for (const std::string& trouble : Troubles(driver_->CacheNow()))
    text += fmt::format("degraded: {}\n", OneLine(trouble));
  return text.empty() ? "ok\n" : text;
}

std::vector<std::string> Daemon::Troubles(const CacheStatus& cache) const {
  std::vector<std::string> troubles;
  for (const auto& runner : driver_->stores()) {
    if (const StoreStatus& store = cache.stores[runner->id()];
        store.condition != SsdCondition::kInService)
      troubles.push_back(fmt::format("{} is {}: {}", runner->name(), Name(store.condition),
                                     Message(store.reason)));
  }
  if (const absl::Status saved = driver_->ledger().health(); !saved.ok())
    troubles.push_back(fmt::format("invalidations are not saved: {}", Message(saved)));
  if (const absl::Status used = remote_ ? remote_->Status().bypassed : absl::OkStatus(); !used.ok())
    troubles.push_back(fmt::format("the shared store is bypassed: {}", Message(used)));
  return troubles;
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
  for (const std::string& trouble : Troubles(cache)) text += "; " + trouble;
  const Reloaded reload = reloader_->latest();
  if (!reload.failure.empty()) text += "; reload failed, the old settings stay: " + reload.failure;
  if (!reload.need_restart.empty())
    text += fmt::format("; restart to apply {}", fmt::join(reload.need_restart, ", "));
  return text;
}

void Daemon::StopServers() {
  grpc_.reset();
  memory_.reset();
  if (home_) home_->StopListening();
}

absl::Status Daemon::Drain() {
  const Duration time = reloader_->drain_time();
  const Time deadline = Clock::now() + time;
  grpc_->ReportStopping();
  if (remote_) remote_->Drain(Clock::now() + std::min<Duration>(time / 4, kTimeForUploads));
  driver_->Quiesce(Clock::now() + std::min<Duration>(time / 2, kTimeForRunningTransfers));
  StopServers();
  const std::vector<StoreStatus> stores = driver_->CacheNow().stores;
  if (std::ranges::any_of(stores, &StoreStatus::attached))
    KVTIER_RETURN_IF_ERROR(driver_->Flush([deadline] { return Clock::now() >= deadline; }));
  // Nothing waits for a store that is not open.
  const Time last_look = Clock::now() + kTimeToLookAtDisk;
  for (size_t id = 0; id < stores.size(); ++id) {
    if (!stores[id].attached) KVTIER_RETURN_IF_ERROR(store_keepers_[id]->Stop(last_look));
  }
  return absl::OkStatus();
}

}  // namespace kvtier::daemon
