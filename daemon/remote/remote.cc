#include "daemon/remote/remote.h"

#include "base/errors.h"
#include "daemon/remote/fetcher.h"
#include "daemon/remote/generation_exchange.h"
#include "daemon/remote/uploader.h"
#include "daemon/waiting.h"

namespace kvtier::daemon {
namespace {

constexpr std::chrono::seconds kLeastStoreTimeout{2};
constexpr size_t kMostSharedSegments = 131072;

std::optional<SharedPrompt> DescribePrompt(const Cache& cache, WorkerId worker,
                                           const ChainRef& chain) {
  const NamespaceRecord* space = cache.RecordOf(worker, chain.space);
  if (space == nullptr || chain.keys.size() == 0) return std::nullopt;
  // The core looks at each of the prompt's segments under its lock, so an enormous prompt is shared
  // only in part.
  const size_t most = kMostSharedSegments / (space->shape.groups.size() * space->shape.shards());
  return SharedPrompt{*space,
                      {std::string(chain.keys.First(std::min(chain.keys.size(), most)).packed),
                       chain.keys.key_bytes},
                      cache.PrefillOf(worker, chain.space)};
}

}  // namespace

// Each part is given the parts that it uses, which are declared before it.
struct Remote::Parts {
  Parts(Remote& remote, Driver& driver, std::shared_ptr<Worker> worker)
      : link(remote.config_.address->text),
        local(driver, std::move(worker)),
        generations(*remote.store_, link, driver, remote.stop_.get_token()),
        fetcher(remote.config_, *remote.store_, link, local),
        uploader(remote.config_, *remote.store_, link, local) {}

  RemoteLink link;
  LocalCache local;
  GenerationExchange generations;
  Fetcher fetcher;
  Uploader uploader;
};

Remote::Remote(RemoteConfig config) : config_(std::move(config)) {}

Remote::~Remote() { stop_.request_stop(); }

absl::StatusOr<std::unique_ptr<Remote>> Remote::Open(const RemoteConfig& config) {
  std::unique_ptr<Remote> remote(new Remote(config));
  const ObjectStore::Limits limits{std::max<Duration>(kLeastStoreTimeout, config.wait),
                                   remote->stop_.get_token()};
  KVTIER_ASSIGN_OR_RETURN(remote->store_, ObjectStore::Open(*config.address, limits));
  return remote;
}

absl::Status Remote::Start(Driver& driver) {
  KVTIER_ASSIGN_OR_RETURN(std::shared_ptr<Worker> worker,
                          driver.Attach("shared store", std::nullopt, /*is_internal=*/true));
  parts_ = std::make_unique<Parts>(*this, driver, std::move(worker));
  return absl::OkStatus();
}

absl::Status Remote::MayOpenSsd() const {
  if (!config_.guards_ssd || parts_->generations.has_read()) return absl::OkStatus();
  return absl::UnavailableError(
      "the shared store has not yet said whether other nodes have invalidated what is on it; mend "
      "the store, or restart with --ssd-waits-for-remote=off");
}

void Remote::BeforeAcquire(const Worker& worker, const AcquireCall& call, Time deadline) {
  const Time began = Clock::now();
  if (deadline != Time::max()) deadline = began + (deadline - began) / 2;
  for (bool is_first = true, again = true; again; is_first = false) {
    std::optional<SharedPrompt> prompt;
    uint32_t hit = 0;
    parts_->local.driver().Run([&](Cache& cache) {
      const absl::StatusOr<Hit> found = cache.Probe(worker.id, call.chain, call.have);
      if (!found.ok() || cache.RenewsLease(call)) return;
      hit = found->length;
      prompt = DescribePrompt(cache, worker.id, call.chain);
    });
    if (!prompt) return;
    const size_t length = prompt->keys.size();
    if (is_first && hit > call.have) {
      SharedPrompt used{prompt->space, prompt->keys, prompt->prefill};
      used.keys.packed.resize(std::min<size_t>(hit, length) * used.keys.key_bytes);
      parts_->uploader.Offer(std::move(used), Uploader::Occasion::kHit);
    }
    again = hit < length &&
            parts_->fetcher.Fetch({*std::move(prompt), call.have, hit, began, deadline});
  }
}

void Remote::AfterPublish(const Worker& worker, const ChainRef& chain) {
  std::optional<SharedPrompt> prompt;
  parts_->local.driver().Run(
      [&](Cache& cache) { prompt = DescribePrompt(cache, worker.id, chain); });
  if (prompt) parts_->uploader.Offer(*std::move(prompt), Uploader::Occasion::kPublish);
}

void Remote::BeforeRaise() { parts_->generations.Exchange().IgnoreError(); }

absl::Status Remote::AfterRaise(const Scope& scope, absl::FunctionRef<bool()> give_up) {
  if (const absl::Status told = parts_->generations.Exchange(); !told.ok()) {
    return Error(Code::kUnavailable,
                 "it is done on this node, but the other nodes do not know yet, because of the "
                 "shared store: {}. This node keeps trying; run the command again to be sure",
                 Message(told));
  }
  if (!SleepUnlessStopped(stop_.get_token(), kGenerationsStayFresh))
    return absl::UnavailableError("the other nodes have been told, but the daemon is stopping");
  if (!scope.tenant) return absl::OkStatus();
  const absl::Status deleted =
      store_->DeleteAll(FolderOfObjects(*scope.tenant, scope.model), give_up);
  if (deleted.ok()) return absl::OkStatus();
  return Error(Code::kUnavailable,
               "no node fetches the tenant's objects any more, but some are still in the shared "
               "store: {}. Run the command again, or let them expire",
               Message(deleted));
}

void Remote::Drain(Time deadline) {
  parts_->uploader.AwaitIdle(deadline);
  stop_.request_stop();
}

RemoteStatus Remote::Status() const {
  RemoteStatus status = parts_->link.Status();
  status.running_fetches = parts_->fetcher.running();
  status.pending_uploads = parts_->uploader.pending();
  return status;
}

}  // namespace kvtier::daemon
