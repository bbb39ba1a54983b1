#include "daemon/transfer/driver.h"

#include "base/errors.h"
#include "base/limits.h"
#include "base/size_text.h"
#include "daemon/ledger.h"
#include "daemon/transfer/host_copies.h"
#include "daemon/transfer/ssd_shares.h"
#include "daemon/transfer/store_runner.h"

namespace kvtier::daemon {
namespace {

constexpr std::chrono::milliseconds kTick{50};
constexpr std::chrono::seconds kLongestHealthySilence{5};
constexpr std::chrono::seconds kDropWarningInterval{30};
constexpr size_t kTokenBytes = 16;

absl::Status UnknownWorker() {
  return absl::UnauthenticatedError(
      "worker_token is unknown; call Attach and keep its stream open");
}

absl::Status Stopping() { return absl::UnavailableError("the daemon is stopping"); }

}  // namespace

Driver::Driver(std::unique_ptr<Arena> arena, const Config& config)
    : boot_id_(RandomBytes(kTokenBytes)),
      arena_(std::move(arena)),
      max_segments_(config.max_segments),
      most_recovered_(config.given.at("max-segments").chosen() ? config.max_segments
                                                               : kDefaultMaxSegments),
      keeps_notes_(config.keep_notes),
      ledger_(std::make_unique<Ledger>(config.state_dir, config.runtime_dir)),
      meter_(config.criteria),
      sizing_(config.policy.kind),
      gpus_(std::make_unique<Gpus>(config.gpu, *arena_)),
      mapper_(std::make_unique<RegionMapper>(*gpus_, *arena_)),
      cpu_(*arena_) {}

absl::StatusOr<std::unique_ptr<Driver>> Driver::Open(const Config& config) {
  KVTIER_ASSIGN_OR_RETURN(std::unique_ptr<Arena> arena,
                          Arena::Create(config.ram, config.numa_nodes));
  std::unique_ptr<Driver> driver(new Driver(std::move(arena), config));
  KVTIER_RETURN_IF_ERROR(driver->OpenTiers(config));
  driver->SetBindings(config.bindings);
  driver->last_tick_ = Clock::now();
  driver->clock_ =
      std::jthread([self = driver.get()](const std::stop_token& stop) { self->KeepTime(stop); });
  return driver;
}

// Between ticks, this thread works off the core's backlog.
void Driver::KeepTime(const std::stop_token& stop) {
  NameThisThread("kvtier-clock");
  for (; !stop.stop_requested(); mutex_.LetOthersIn()) {
    const Lock lock(mutex_);
    const Time next_tick = last_tick_.load() + kTick;
    if (!cache_->has_backlog()) backlog_.wait_until(mutex_, next_tick);
    if (Clock::now() >= next_tick) {
      Tick();
    } else {
      cache_->AdvanceTo(Clock::now());
      ExecuteOrders();
    }
  }
}

void Driver::Tick() {
  cache_->AdvanceTo(Clock::now());
  if (ledger_->CatchUp()) Outdate(*cache_);
  ExecuteOrders();
  meter_.RecordCounters(cache_->counters(), Clock::now());
  last_tick_ = Clock::now();
  WarnOfDrops();
  LogStoreConditions();
}

void Driver::LogStoreConditions() {
  const CacheStatus cache = cache_->Status();
  for (const auto& runner : stores_) {
    const StoreStatus& store = cache.stores[runner->id()];
    // StoreKeeper logs the outage of a store that is not open, and its end.
    const SsdCondition condition = store.attached ? store.condition : SsdCondition::kInService;
    if (std::exchange(logged_conditions_[runner->id()], condition) == condition || !store.attached)
      continue;
    Log(store.reason.ok() ? Level::kInfo : Level::kWarning, "{} is {}{}{}", runner->name(),
        Name(condition), store.reason.ok() ? "" : ": ", Message(store.reason));
  }
}

uint64_t Driver::Drops() const {
  return cache_->counters().tiers[Tier::kSsd].tallies[Tally::kRefusedRamNeeded];
}

void Driver::WarnOfDrops() {
  if (Drops() == logged_drops_ || Clock::now() < next_drop_warning_) return;
  next_drop_warning_ = Clock::now() + kDropWarningInterval;
  Log(Level::kWarning,
      "{} stored segments had to leave RAM before the SSD had written them, and are misses now",
      Drops() - logged_drops_);
  logged_drops_ = Drops();
}

uint64_t Driver::TakeDrops(Worker& worker) const {
  const Lock lock(mutex_);
  return Drops() - std::exchange(worker.drops_told, Drops());
}

CacheConfig Driver::SizesFor() const {
  std::vector<StoreSize> stores;
  for (const auto& store : stores_) {
    const SsdBudget budget = store->files().budget();
    stores.push_back(StoreSize::For(budget.data, budget.records));
  }
  CacheConfig sizes = CacheConfig::For(arena_->size(), std::move(stores));
  sizes.max_entries = std::min(sizes.max_entries, max_segments_.load());
  return sizes;
}

absl::Status Driver::OpenTiers(const Config& config) {
  KVTIER_RETURN_IF_ERROR(gpus_->OpenPools());
  while (stores_.size() < config.ssd.directories.size()) {
    stores_.push_back(
        std::make_unique<StoreRunner>(stores_.size(), config.ssd, arena_->at(Bytes(0)), cpu_,
                                      meter_, [this](const OrderDone& done) { Complete(done); }));
  }
  if (!stores_.empty()) shares_ = std::make_unique<SsdShares>(*this, config.ssd);
  CacheConfig sizes = SizesFor();
  sizes.numa_nodes = arena_->nodes().size();
  // Each thread has a slice to copy, and another that waits.
  sizes.copy_window = std::max(sizes.copy_window, kSliceSize * 2 * cpu_.most_on_a_node());
  sizes.gpu = gpus_->pool_size();
  sizes.gpu_pools = gpus_->pools().size();
  sizes.ssd_timeout = config.ssd_timeout;
  sizes.keeps_recovered_pins = !config.ssd.may_shrink;
  sizes.unix_epoch = Clock::now() - std::chrono::system_clock::now().time_since_epoch();
  sizes.policy = config.policy;
  sizes.given_policy_clock = config.policy.fixed_costs;
  sizes.quotas = config.quotas;
  sizes.tenant_idle_time = config.tenant_idle_time;
  sizes.keeps_notes = config.keep_notes;
  const Lock lock(mutex_);
  cache_ = std::make_unique<Cache>(sizes);
  logged_conditions_.resize(stores_.size());
  for (const auto& store : stores_)
    cache_->DetachStore(store->id(), absl::UnavailableError("it is not open yet"));
  return absl::OkStatus();
}

// A default that was lowered for a memory limit must not cut down an existing store.
bool Driver::AllowMoreSegments() {
  constexpr size_t kStep = 1024;
  const size_t entries = cache_->Status().entries;
  if (entries >= most_recovered_ || entries < SizesFor().max_entries) return false;
  const size_t limit = std::min(entries + kStep, most_recovered_);
  max_segments_ = std::max(max_segments_.load(), limit);
  cache_->RaiseEntryLimit(limit);
  return true;
}

absl::Status Driver::Recover(StoreRunner& store) {
  SsdStore& files = store.files();
  // The scan waits for the disk, so it holds the lock only for one record at a time.
  const auto scan = [&](const RecordFilters& core) ABSL_NO_THREAD_SAFETY_ANALYSIS {
    mutex_.unlock();
    absl::Status status = files.Recover(
        {[&](const NamespaceRecord& record) {
           const Lock lock(mutex_);
           if (record.generation == ledger_->GenerationOf(record)) core.offer_namespace(record);
         },
         [&](const SegmentRecord& record) {
           const Lock lock(mutex_);
           return core.keep_segment(record) || (AllowMoreSegments() && core.keep_segment(record));
         },
         [&](std::string_view learned) {
           const Lock lock(mutex_);
           core.offer_learned(learned);
         }});
    mutex_.lock();
    return status;
  };
  absl::Status status;
  Run([&](Cache& cache) {
    status = cache.Recover(store.id(), scan, files.addresses(), files.can_punch());
  });
  return status;
}

Driver::~Driver() {
  clock_ = {};
  {
    const Lock lock(mutex_);
    closing_ = true;
    while (open_orders_ > 0) progress_.wait(mutex_);
  }
  mutex_.AwaitTasks();
  cpu_.Join();
  mapper_.reset();
  gpus_.reset();
  for (auto& store : stores_) store.reset();
}

absl::StatusOr<std::shared_ptr<Worker>> Driver::Attach(std::string name, std::optional<Peer> peer,
                                                       bool is_internal) {
  const Lock lock(mutex_);
  if (quiescing_) return Stopping();
  if (workers_.size() >= kMaxWorkers)
    return Error(Code::kResourceExhausted, "{} workers are attached, which is the limit",
                 kMaxWorkers);
  const std::shared_ptr<Worker> worker(new Worker{WorkerId{++last_id_}, RandomBytes(kTokenBytes),
                                                  std::move(name), std::move(peer), is_internal});
  worker->drops_told = Drops();
  workers_.emplace(worker->token, worker);
  return worker;
}

void Driver::Detach(Worker& worker) {
  worker.regions.Clear();
  const Lock lock(mutex_);
  worker.attached = false;
  cache_->AdvanceTo(Clock::now());
  cache_->DetachWorker(worker.id);
  ExecuteOrders();
  ForgetIfIdle(worker);
}

void Driver::ForgetIfIdle(const Worker& worker) {
  if (!worker.attached && worker.transfers.size() == 0) workers_.erase(worker.token);
}

absl::StatusOr<std::shared_ptr<Worker>> Driver::FindWorker(std::string_view token) const {
  const Lock lock(mutex_);
  const auto found = workers_.find(std::string(token));
  if (found == workers_.end() || !found->second->attached) return UnknownWorker();
  return found->second;
}

std::vector<std::shared_ptr<Worker>> Driver::Workers() const {
  const Lock lock(mutex_);
  std::vector<std::shared_ptr<Worker>> attached;
  for (const auto& [token, worker] : workers_) {
    if (worker->attached && !worker->is_internal) attached.push_back(worker);
  }
  return attached;
}

void Driver::Run(absl::FunctionRef<void(Cache&)> call) {
  const Lock lock(mutex_);
  cache_->AdvanceTo(Clock::now());
  call(*cache_);
  ExecuteOrders();
}

void Driver::RunInSteps(absl::FunctionRef<bool(Cache&)> step) {
  for (bool more = true; more; mutex_.LetOthersIn()) Run([&](Cache& cache) { more = step(cache); });
}

absl::Status Driver::RunFor(const Worker& worker, absl::FunctionRef<absl::Status(Cache&)> call) {
  absl::Status status;
  Run([&](Cache& cache) { status = worker.attached ? call(cache) : UnknownWorker(); });
  return status;
}

absl::Status Driver::Start(Transfer& transfer,
                           absl::FunctionRef<absl::Status(Cache&, TransferId)> call) {
  Worker* worker = transfer.options_.worker.get();
  const Lock lock(mutex_);
  if (worker != nullptr) {
    if (quiescing_) return Stopping();
    if (!worker->attached) return UnknownWorker();
    KVTIER_RETURN_IF_ERROR(worker->transfers.Admit(transfer.options_.name, transfer.options_.size));
  }
  cache_->AdvanceTo(Clock::now());
  const TransferId id{++last_id_};
  absl::Status status = call(*cache_, id);
  if (status.ok()) {
    transfer.id_ = id;
    transfers_.emplace(id, &transfer);
    if (worker != nullptr)
      worker->transfers.Add(transfer.options_.name, id, transfer.options_.size);
  }
  ExecuteOrders();
  return status;
}

void Driver::Cancel(std::string_view token, uint64_t name) {
  const Lock lock(mutex_);
  const auto found = workers_.find(std::string(token));
  if (found == workers_.end()) return;
  const std::shared_ptr<Worker> worker = found->second;
  if (const std::optional<TransferId> running = worker->transfers.Cancel(name)) {
    cache_->Cancel(*running);
    ExecuteOrders();
  }
  while (worker->transfers.IsRunning(name)) progress_.wait(mutex_);
}

std::optional<absl::Status> Driver::Await(absl::FunctionRef<void(Cache&, TransferId)> start,
                                          absl::FunctionRef<bool()> give_up) {
  Transfer awaited(*this, {});
  KVTIER_RETURN_IF_ERROR(Start(awaited, [&](Cache& cache, TransferId id) {
    start(cache, id);
    return absl::OkStatus();
  }));
  do {
    if (const auto message = awaited.Next(Clock::now() + kTick))
      return std::get<FlushFinished>(std::get<Event>(*message)).status;
  } while (!give_up());
  return std::nullopt;
}

absl::Status Driver::Flush(absl::FunctionRef<bool()> give_up, bool queued_only) {
  if (!queued_only) {
    // Bounded, because publishes may put segments on probation as fast as this takes them off.
    size_t steps = CacheNow().entries / kStartsInAStep;
    RunInSteps([&](Cache& cache) { return steps-- > 0 && cache.EndSomeProbation(); });
    Run([](Cache& cache) { cache.BeginSavingUses(); });
    RunInSteps([](Cache& cache) { return cache.is_saving_uses(); });
  }
  std::vector<StoreStatus> before;
  const auto status = Await(
      [&](Cache& cache, TransferId id) {
        before = cache.Status().stores;
        cache.StartFlush(id, queued_only);
      },
      give_up);
  if (!status)
    return Error(Code::kDeadlineExceeded, "{} still wait for the SSD",
                 FormatSize(CacheNow().unwritten));
  KVTIER_RETURN_IF_ERROR(*status);
  // A store's files may have gone since its StoreKeeper last looked.
  for (const auto& store : stores_) {
    const bool is_left_out =
        before[store->id()].condition == SsdCondition::kOutOfService && stores_.size() > 1;
    if (const absl::Status intact = is_left_out ? absl::OkStatus() : store->files().CheckIntact();
        !intact.ok())
      return Error(Code::kUnavailable, "{} is not safe: {}", store->name(), Message(intact));
  }
  return absl::OkStatus();
}

absl::Status Driver::Resize(StoreRunner& store, Reclaim reclaim,
                            absl::FunctionRef<bool()> give_up) {
  const auto start = [&](Cache& cache, TransferId id) {
    const CacheConfig sizes = SizesFor();
    cache.RaiseEntryLimit(sizes.max_entries);
    cache.StartResize(id, store.id(), sizes.stores[store.id()], reclaim);
  };
  return Await(start, give_up).value_or(absl::DeadlineExceededError("the SSD is still at it"));
}

CacheStatus Driver::CacheNow() const {
  const Lock lock(mutex_);
  return cache_->Status();
}

void Driver::StopWaitingForFlush(const Transfer& flush) {
  const Lock lock(mutex_);
  transfers_.erase(flush.id());
}

void Driver::Quiesce(Time deadline) {
  for (const auto& store : stores_) store->files().AbandonErasure();
  const Lock lock(mutex_);
  quiescing_ = true;
  while (!transfers_.empty() && Clock::now() < deadline) progress_.wait_until(mutex_, deadline);
}

Snapshot Driver::TakeSnapshot() {
  Snapshot snapshot{.tiers = {Tier::kRam},
                    .gpus = gpus_->TakeSnapshot(),
                    .cpu = ProcessCpuTime(),
                    .criteria = meter_.criteria()};
  if (gpus_->pool_size() > Bytes(0)) snapshot.tiers.insert(snapshot.tiers.begin(), Tier::kGpu);
  if (!stores_.empty()) {
    snapshot.tiers.push_back(Tier::kSsd);
    snapshot.ssd.emplace();
    for (const auto& store : stores_) {
      snapshot.ssd->Add(store->files().activity());
      snapshot.directories.push_back(store->files().directory());
    }
    snapshot.ssd->busy /= static_cast<int64_t>(stores_.size());
  }
  Movement overdue_writes{.to = Tier::kSsd,
                          .since = Clock::now() - snapshot.criteria.ssd_write_p95};
  {
    const Lock lock(mutex_);
    snapshot.cache = cache_->Status();
    snapshot.series = cache_->series().all();
    snapshot.quotas = cache_->quotas();
    snapshot.lock = mutex_.times();
    overdue_writes.segments = cache_->WritesQueuedBefore(overdue_writes.since);
    meter_.RecordCounters(snapshot.cache.counters, Clock::now());
    for (const auto& [token, worker] : workers_) {
      snapshot.workers += worker->is_internal ? 0 : 1;
      snapshot.regions += worker->regions.size();
      for (const auto& [device, name, reason] : worker->regions.Paths())
        snapshot.gpus.paths.push_back({worker->name, device, name, reason});
    }
  }
  const Time now = Clock::now();
  snapshot.totals = meter_.Read();
  snapshot.sizing =
      sizing_.Estimate({snapshot.cache.capacity[Tier::kRam], snapshot.cache.capacity[Tier::kSsd]});
  // Neither has reached the meter, and behind a hung disk neither will.
  Meter::Window window = meter_.ReadWindow(now);
  if (snapshot.ssd) {
    window.running.push_back(overdue_writes);
    window.running.push_back({.to = Tier::kSsd,
                              .segments = snapshot.ssd->committing,
                              .since = snapshot.ssd->committing_since});
    snapshot.totals.queued_segments[Tier::kSsd][TierOp::kWrite] += snapshot.ssd->committing;
  }
  snapshot.findings = Judge(window, snapshot.tiers, snapshot.criteria, now);
  return snapshot;
}

absl::Status Driver::Health() const {
  if (quiescing_) return Stopping();
  KVTIER_RETURN_IF_ERROR(gpus_->Health());
  const Duration silence = Clock::now() - last_tick_.load();
  return silence < kLongestHealthySilence
             ? absl::OkStatus()
             : Error(Code::kUnavailable, "the cache has not answered for {:.0f} s",
                     Seconds(silence));
}

absl::Status Driver::OpenNamespace(const Worker& worker, NamespaceRecord& record,
                                   std::optional<uint64_t> expected) {
  const Lock lock(mutex_);
  if (!worker.attached) return UnknownWorker();
  if (!worker.is_internal)
    KVTIER_RETURN_IF_ERROR(bindings_->Check(worker.peer, record.tenant.value_or("")));
  if (expected)
    KVTIER_RETURN_IF_ERROR(
        Within("it is unknown whether the model was invalidated", ledger_->unread()));
  record.generation = ledger_->GenerationOf(record);
  // A lower generation comes from a ledger that was lost, which says nothing against the worker.
  if (expected && *expected < InvalidationsIn(record.generation)) {
    return Error(Code::kFailedPrecondition,
                 "the model has been invalidated: expected_generation is {}, but it is now at {}; "
                 "open the namespace anew",
                 *expected, InvalidationsIn(record.generation));
  }
  return cache_->OpenNamespace(worker.id, record);
}

void Driver::RaiseGeneration(std::string_view model, uint64_t step) {
  ChangeGenerations([&] { ledger_->Raise(model, step); });
}

void Driver::ClearTenant(std::string_view tenant, std::string_view model) {
  ChangeGenerations([&] { ledger_->ClearTenant(tenant, model); });
}

bool Driver::MergeGenerations(const Generations& other) {
  Generations merged = ledger_->Copy();
  if (!merged.Merge(other)) return false;
  ChangeGenerations([&] { ledger_->Merge(other); });
  Sweep sweep{Chore::kRemoveOutdated};
  RunInSteps([&](Cache& cache) { return cache.Continue(sweep); });
  return true;
}

void Driver::ChangeGenerations(absl::FunctionRef<void()> change) {
  Run([&](Cache& cache) {
    const uint64_t tenant_clears = ledger_->TenantClears();
    change();
    Outdate(cache);
    // A tenant's bytes cannot be erased while it holds leases on them.
    if (ledger_->TenantClears() != tenant_clears) cache.EndOutdatedLeases();
  });
}

void Driver::Outdate(Cache& cache) const {
  cache.Outdate([&](const NamespaceRecord& record) { return ledger_->GenerationOf(record); });
}

}  // namespace kvtier::daemon
