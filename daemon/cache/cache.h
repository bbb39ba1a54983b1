#pragma once

#include <memory>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "daemon/cache/orders.h"
#include "daemon/cache/sizing_facts.h"
#include "daemon/cache/status.h"
#include "daemon/cache/survey.h"
#include "daemon/cache/sweep.h"
#include "daemon/cache/watch.h"
#include "kvtier/report.h"

namespace kvtier::daemon {

// The cache core: a state machine. Calls and completions go in; decisions come back, and orders
// come out of TakeOrders. It does no I/O, copies no payload and reads no clock, so the daemon and
// the tests drive the same code. A call that returns an error has changed nothing.
//
// Not thread-safe.
class Cache {
 public:
  explicit Cache(const CacheConfig& config);
  ~Cache();

  // To close a store: detach it, wait until it is idle, and call ForgetStore until that returns
  // false. See StoreAttachment.
  void DetachStore(StoreId store, absl::Status why);
  bool StoreIsIdle(StoreId store) const;
  bool ForgetStore(StoreId store);
  // Attaches a store that is new or forgotten. `scan` passes the index's records to the filters,
  // and may let other calls in between. The data file may reach beyond the store's size, up to
  // `addresses`; StartResize then shrinks it.
  absl::Status Recover(StoreId store, absl::FunctionRef<absl::Status(const RecordFilters&)> scan,
                       Bytes addresses = {}, bool can_punch = true);

  // Sets the time, which never goes back, and ends the leases and holds that have expired. Call it
  // regularly: retries and timeouts also depend on it.
  void AdvanceTo(Time now);
  // With `given_policy_clock` only. An earlier time than before has no effect.
  void SetPolicyClock(Time now);
  // Lets waiting work go on. Call it after every other call, or group of calls.
  std::vector<Order> TakeOrders();
  // Long jobs, such as shrinking a store, advance by one short step in each TakeOrders. While this
  // is true, call it again without waiting for anything else.
  bool has_backlog() const;
  // Reports the result of an order.
  void Complete(const OrderDone& done);

  absl::Status OpenNamespace(WorkerId worker, const NamespaceRecord& record);
  void CloseNamespace(WorkerId worker, const Digest& space);
  // Cancels the worker's transfers, and leaves its leases to the backlog.
  void DetachWorker(WorkerId worker);

  absl::StatusOr<Hit> Probe(WorkerId worker, const ChainRef& chain, uint32_t have,
                            const LoaderPools& pools = {}) const;
  absl::StatusOr<Acquired> Acquire(const AcquireCall& call);
  // Returns whether the lease, and for another worker than its owner a view of it, was still there.
  bool Release(WorkerId worker, LeaseId lease);

  // For the shared store. None of these counts as a request or a use.
  absl::StatusOr<Survey> SurveyOf(WorkerId worker, const ChainRef& chain) const;
  PrefillCurve PrefillOf(WorkerId worker, const Digest& space) const;
  // Whether Acquire would only renew the lease that this request has.
  bool RenewsLease(const AcquireCall& call) const;
  // Leases one segment of the chain's only position, for a view that is not counted or metered.
  // Gives the position's note.
  absl::StatusOr<std::string> Lend(WorkerId worker, const ChainRef& chain, uint32_t slot,
                                   LeaseId id);

  // Keeps the SSD reading a lease's segments, for a load that cannot start yet.
  void ReadAhead(LeaseId lease, uint32_t position);
  // The segments that a view would have, without their extents. It opens none.
  absl::StatusOr<ViewReady> PlanView(const ViewCall& call);

  // On success, each of these ends with a notice: LoadFinished, ViewReady, PublishFinished or
  // FlushFinished.
  absl::Status StartLoad(const LoadCall& call);
  absl::Status StartView(const ViewCall& call);
  absl::Status StartPublish(const PublishCall& call);
  // Saves the segments' last uses as a backlog, so that a flush that follows has few left to save.
  void BeginSavingUses();
  bool is_saving_uses() const;
  // Does a little of the offering that StartFlush would do at once. Returns whether more is left.
  bool EndSomeProbation();
  // Unless `queued_only`, segments that the policy has kept off the SSD so far are offered again.
  void StartFlush(TransferId flush, bool queued_only = false);

  // Tells the policy what it can learn from: the prefill's cost, and what bears on the prompt's
  // reuse.
  absl::Status Report(WorkerId worker, const Digest& space, const RequestReport& report);

  // Ends with FlushFinished. See StoreSizer.
  void StartResize(TransferId resize, StoreId store, const StoreSize& size, Reclaim reclaim);
  // Does nothing unless that is more than CacheConfig::max_entries.
  void RaiseEntryLimit(size_t entries);
  // Not OK while the store's file system has no more free than the operator's reserve.
  void SetReserve(StoreId store, const absl::Status& status);
  // Makes what is of any other generation unreachable, and cancels its publishes.
  void Outdate(GenerationOf generation_of);
  // Outdated segments can be removed only once they are out of use.
  void EndOutdatedLeases();
  bool HoldsOutdated(StoreId store) const;
  // No value makes the tenant an ordinary one again. What is over a limit goes as a backlog.
  void SetQuota(std::string_view tenant, const std::optional<Quota>& quota);
  void SetTenantIdleTime(Duration time);
  // Returns false when the sweep is done.
  bool Continue(Sweep& sweep);

  // Call NextOfWatch at least a few times a second, and EndWatch once, whatever has failed.
  absl::StatusOr<WatchId> BeginWatch(WorkerId worker, const Digest& space);
  absl::StatusOr<WatchStep> NextOfWatch(WorkerId worker, const Digest& space, WatchId watch);
  void EndWatch(WatchId watch);

  // Counts a restore that failed outside the core.
  void NoteFailedRestore(LeaseId lease, Shortfall why);

  void Confirm(TransferId publish);
  void Cancel(TransferId transfer);
  // Whether the view's bytes have stayed in place since ViewReady. Cancel closes it.
  bool IsOpenView(WorkerId worker, TransferId view) const;

  CacheStatus Status() const;
  const CacheCounters& counters() const;
  const DecisionLog& decisions() const;
  std::vector<std::string> Models() const;
  // Those that have a namespace or a quota, by name.
  std::vector<TenantStatus> ListTenants() const;
  Quotas quotas() const;
  std::vector<NamespaceStatus> ListNamespaces() const;
  const SeriesTable& series() const;
  // These are valid until the next call. Null unless the worker has opened it, or the lease exists.
  const NamespaceRecord* RecordOf(WorkerId worker, const Digest& space) const;
  const NamespaceRecord* RecordOf(LeaseId lease) const;
  std::vector<const NamespaceRecord*> OpenedBy(WorkerId worker) const;
  // Empty unless the worker has opened the namespace.
  SizingFacts SizingFactsOf(WorkerId worker, const Digest& space) const;
  // Writes that have waited since before `time` and are not ordered yet.
  uint64_t WritesQueuedBefore(Time time) const;

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

}  // namespace kvtier::daemon
