#pragma once

#include <condition_variable>
#include <memory>
#include <string>
#include <thread>

#include "absl/container/flat_hash_map.h"
#include "absl/functional/function_ref.h"
#include "daemon/cache/cache.h"
#include "daemon/config.h"
#include "daemon/telemetry/live_sizing.h"
#include "daemon/telemetry/recorder.h"
#include "daemon/telemetry/snapshot.h"
#include "daemon/transfer/fault_log.h"
#include "daemon/transfer/region_mapper.h"
#include "daemon/transfer/transfer.h"
#include "storage/copy_threads.h"

namespace kvtier {
class Generations;
}  // namespace kvtier

namespace kvtier::daemon {

class Ledger;
class SsdShares;
class StoreRunner;

// Drives the cache core with the real tiers. One lock guards the core; no copy and no I/O happens
// under it. Every order passes Execute, and every completion is metered on its way back.
//
// Thread-safe.
class Driver {
 public:
  // Opens the tiers, but leaves each store of the SSD tier to a StoreKeeper.
  static absl::StatusOr<std::unique_ptr<Driver>> Open(const Config& config);
  // No Transfer may be left. Waits for the I/O in flight, and starts no more.
  ~Driver();

  absl::StatusOr<std::shared_ptr<Worker>> Attach(std::string name, std::optional<Peer> peer,
                                                 bool is_internal = false);
  void Detach(Worker& worker);
  absl::StatusOr<std::shared_ptr<Worker>> FindWorker(std::string_view token) const;
  std::vector<std::shared_ptr<Worker>> Workers() const;

  // Detaches the workers that have a namespace open which they may no longer use. In
  // driver_access.cc, as the checks are.
  void SetBindings(Bindings bindings);
  std::shared_ptr<const Bindings> bindings() const;
  // These pass at once while no tenant is bound, and for a token or lease that does not exist.
  // A token is a secret, but it must not lend its worker's rights to another user.
  absl::Status CheckCaller(std::string_view token,
                           absl::FunctionRef<std::optional<Peer>()> caller) const;
  absl::Status CheckLease(const Worker& worker, LeaseId lease) const;

  // Fills in the record's generation, unless the model has been invalidated beyond `expected`.
  absl::Status OpenNamespace(const Worker& worker, NamespaceRecord& record,
                             std::optional<uint64_t> expected);
  // Each of these changes the ledger and the core in one step. Ledger::Save then makes that
  // durable.
  void RaiseGeneration(std::string_view model, uint64_t step);
  void ClearTenant(std::string_view tenant, std::string_view model);
  // Also removes what that outdates. Returns whether anything has changed.
  bool MergeGenerations(const Generations& other);
  // Passes an open store's index to the core, which then attaches the store.
  absl::Status Recover(StoreRunner& store);

  // Calls into the core and carries out what it orders.
  void Run(absl::FunctionRef<void(Cache&)> call);
  // The same for a long job: repeats `step` while it returns true, and lets other calls in between.
  void RunInSteps(absl::FunctionRef<bool(Cache&)> step);
  // Like Run, if the worker is still attached.
  absl::Status RunFor(const Worker& worker, absl::FunctionRef<absl::Status(Cache&)> call);
  // The same, for a call that starts a transfer under the id that it is given.
  absl::Status Start(Transfer& transfer, absl::FunctionRef<absl::Status(Cache&, TransferId)> call);

  // How many segments have left RAM before their write since the worker last asked.
  uint64_t TakeDrops(Worker& worker) const;

  // `busy` is the time that the copy took, or nullopt if it was not made.
  void FinishOwnCopy(Transfer& transfer, const Transfer::OwnCopy& copy,
                     std::optional<Duration> busy, Phase phase = Phase::kExport);

  // Returns once that transfer of that worker no longer touches its memory, and never will.
  void Cancel(std::string_view token, uint64_t name);

  // `give_up` is asked several times a second.
  absl::Status Flush(absl::FunctionRef<bool()> give_up, bool queued_only = false);
  // Brings the core and the store's files to the store's present share.
  absl::Status Resize(StoreRunner& store, Reclaim reclaim, absl::FunctionRef<bool()> give_up);
  // Refuses new workers and transfers, and waits for the running ones.
  void Quiesce(Time deadline);

  Snapshot TakeSnapshot();
  CacheStatus CacheNow() const;
  // Fails while the daemon stops, after a sticky CUDA error, or if the core has not been reachable
  // lately. It does not wait for the core.
  absl::Status Health() const;
  Ledger& ledger() { return *ledger_; }
  Meter& meter() { return meter_; }
  Recorder& recorder() { return recorder_; }
  LiveSizing& sizing() { return sizing_; }
  CopyThreads& copy_threads() { return cpu_; }

  const Arena& arena() const { return *arena_; }
  const Gpus& gpus() const { return *gpus_; }
  RegionMapper& mapper() { return *mapper_; }
  // By id. Without an SSD tier there are none, and the shares are null.
  const std::vector<std::unique_ptr<StoreRunner>>& stores() const { return stores_; }
  SsdShares* shares() const { return shares_.get(); }
  bool keeps_notes() const { return keeps_notes_; }
  const std::string& boot_id() const { return boot_id_; }

 private:
  friend class Transfer;

  Driver(std::unique_ptr<Arena> arena, const Config& config);
  absl::Status OpenTiers(const Config& config);
  CacheConfig SizesFor() const;
  void LogStoreConditions() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void ChangeGenerations(absl::FunctionRef<void()> change);
  void Outdate(Cache& cache) const;
  bool AllowMoreSegments() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void KeepTime(const std::stop_token& stop);
  void Tick() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  uint64_t Drops() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void WarnOfDrops() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // For what ends with FlushFinished. Gives no value once the caller gives up.
  std::optional<absl::Status> Await(absl::FunctionRef<void(Cache&, TransferId)> start,
                                    absl::FunctionRef<bool()> give_up);
  void StopWaitingForFlush(const Transfer& flush);
  void ForgetIfIdle(const Worker& worker) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  // In driver_orders.cc.
  void ExecuteOrders() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Execute(StoreOrder order) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Execute(CopySegments order) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void StartCopy(Transfer& transfer, CopySegments order);
  void Execute(PromoteSegment order) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Execute(Notice notice) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Execute(ViewClosed order);
  void Complete(const OrderDone& done);

  const std::string boot_id_;
  const std::unique_ptr<Arena> arena_;
  std::atomic<size_t> max_segments_;
  const size_t most_recovered_;
  const bool keeps_notes_;
  const std::unique_ptr<Ledger> ledger_;
  Meter meter_;
  Recorder recorder_;
  LiveSizing sizing_;
  std::atomic<Time> last_tick_ = Clock::now();
  FaultLog faults_;

  mutable TimedMutex mutex_;
  std::condition_variable_any backlog_;   // The core has one.
  std::condition_variable_any progress_;  // A transfer or an order has ended.
  std::unique_ptr<Cache> cache_ ABSL_GUARDED_BY(mutex_);
  std::vector<SsdCondition> logged_conditions_ ABSL_GUARDED_BY(mutex_);  // By store.
  // A detached worker stays until its transfers have ended.
  absl::flat_hash_map<std::string, std::shared_ptr<Worker>> workers_ ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_map<TransferId, Transfer*> transfers_ ABSL_GUARDED_BY(mutex_);
  std::shared_ptr<const Bindings> bindings_ ABSL_GUARDED_BY(mutex_);
  std::atomic<bool> has_bindings_ = false;
  uint64_t logged_drops_ ABSL_GUARDED_BY(mutex_) = 0;
  Time next_drop_warning_ ABSL_GUARDED_BY(mutex_);
  uint64_t last_id_ ABSL_GUARDED_BY(mutex_) = 0;
  size_t open_orders_ ABSL_GUARDED_BY(mutex_) = 0;
  std::atomic<bool> quiescing_ = false;
  bool closing_ ABSL_GUARDED_BY(mutex_) = false;

  std::unique_ptr<Gpus> gpus_;
  std::unique_ptr<RegionMapper> mapper_;
  CopyThreads cpu_;
  std::vector<std::unique_ptr<StoreRunner>> stores_;
  std::unique_ptr<SsdShares> shares_;
  std::jthread clock_;
};

}  // namespace kvtier::daemon
