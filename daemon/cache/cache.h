#pragma once

#include <memory>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "daemon/cache/orders.h"
#include "daemon/cache/sweep.h"

namespace kvtier::daemon {

struct CacheStatus {
  CacheCounters counters;
  PerTier<Bytes> capacity;
  PerTier<Bytes> used;
  Bytes unique;
  Bytes erasing;    // Evicted from the SSD, and reusable after the next commit.
  Bytes live_rows;  // What the index's rows take by themselves.
  Bytes unwritten;
  absl::Status write_error;
  SsdCondition ssd_condition = SsdCondition::kInService;
  absl::Status ssd_reason;
  bool ssd_attached = true;
  Bytes ssd_excess;  // Beyond a lowered size, and still in use.
  Bytes pinned;
  Bytes pin_limit;
  size_t entries = 0;
  size_t remembered = 0;
  size_t namespaces = 0;
  size_t leases = 0;
  size_t loads = 0;
  size_t holds = 0;
};

// The cache core: a state machine. Calls and completions go in; decisions come back, and orders
// come out of TakeOrders. It does no I/O, copies no payload and reads no clock, so the daemon and
// the tests drive the same code. A call that returns an error has changed nothing.
//
// Not thread-safe.
class Cache {
 public:
  explicit Cache(const CacheConfig& config);
  ~Cache();

  // To change the SSD's store: detach it, wait until it is idle, and call ForgetSsd until that
  // returns false. See SsdAttachment.
  void DetachSsd(absl::Status why);
  bool SsdIsIdle() const;
  bool ForgetSsd();
  // Attaches a store to a new cache, or to one that has forgotten the last. `scan` passes the
  // index's records to the filters, and may let other calls in between. The data files may reach
  // beyond the SSD's size, up to `addresses`; StartSsdResize then shrinks them.
  absl::Status Recover(absl::FunctionRef<absl::Status(const RecordFilters&)> scan,
                       Bytes addresses = {}, bool can_punch = true);

  // Sets the time, which never goes back, and ends the leases and holds that have expired. Call it
  // regularly: retries and patience also depend on it.
  void AdvanceTo(Time now);
  // With `given_policy_clock` only. An earlier time than before has no effect.
  void SetPolicyClock(Time now);
  // Lets waiting work go on. Call it after every other call, or group of calls.
  std::vector<Order> TakeOrders();

  absl::Status OpenNamespace(WorkerId worker, NamespaceRecord record);
  void CloseNamespace(WorkerId worker, const Digest& space);
  // Ends the worker's leases, and cancels its transfers.
  void DetachWorker(WorkerId worker);

  absl::StatusOr<Hit> Probe(WorkerId worker, const ChainRef& chain, uint32_t have,
                            const LoaderPools& pools = {}) const;
  absl::StatusOr<Acquired> Acquire(const AcquireCall& call);
  // Returns whether the lease, and for another worker than its owner a view of it, was still there.
  bool Release(WorkerId worker, LeaseId lease);

  // Keeps the SSD reading a lease's segments, for a load that cannot start yet.
  void ReadAhead(LeaseId lease, uint32_t position);
  // The segments that a view would have, without their extents. It opens none.
  absl::StatusOr<ViewReady> PlanView(const ViewCall& call);

  // On success, each of these ends with a notice: LoadFinished, ViewReady, PublishFinished or
  // FlushFinished.
  absl::Status StartLoad(const LoadCall& call);
  absl::Status StartView(const ViewCall& call);
  absl::Status StartPublish(const PublishCall& call);
  // Unless `queued_only`, segments on probation are offered to the SSD first.
  void StartFlush(TransferId flush, bool queued_only = false);

  absl::Status NotePrefill(WorkerId worker, const Digest& space, Tokens start, Tokens length,
                           Duration time);

  // Takes the SSD's sizes from `sizes`, and ends with FlushFinished. See SsdSizer.
  void StartSsdResize(TransferId resize, const CacheConfig& sizes, bool give_back);
  // Not OK while the SSD's file system is at its reserve.
  void SetSsdReserve(const absl::Status& status);
  // Makes what is of any other generation unreachable, and cancels its publishes.
  void Outdate(absl::FunctionRef<uint64_t(std::string_view model)> generation_of);
  // Returns false when the sweep is done.
  bool Continue(Sweep& sweep);

  // Counts a restore that failed outside the core.
  void NoteFailedRestore(LeaseId lease, Shortfall why);

  void Confirm(TransferId publish);
  void Cancel(TransferId transfer);
  // Whether the view's bytes have stayed in place since ViewReady. Cancel closes it.
  bool IsOpenView(WorkerId worker, TransferId view) const;

  // A failed copy ends its transfer.
  void CopyDone(TransferId transfer, size_t batch, bool succeeded);
  void PromotionDone(GpuPoolId pool, SegmentId segment, bool succeeded);
  // After a device error. RAM or the SSD still has every segment.
  void EmptyGpuPool(GpuPoolId pool);
  // kDataLoss says that the segment is damaged.
  void ReadDone(SegmentId segment, const absl::Status& status, const Timings& timings);
  void SsdProbeDone(const absl::Status& status);
  void SsdResizeDone(const absl::Status& status);
  // `unused` is how much of the ordered space, at its end, the codec has saved.
  void WriteDone(SegmentId segment, const absl::StatusOr<uint64_t>& checksum, Bytes unused = {});
  // `changes` counts all that are durable so far, whether or not this commit succeeded.
  void IndexCommitted(uint64_t changes, const absl::Status& status);

  CacheStatus Status() const;
  const CacheCounters& counters() const;
  const DecisionLog& decisions() const;
  SsdCondition ssd_condition() const;
  std::vector<std::string> Models() const;
  // Valid until the next call. Null unless the worker has opened it.
  const NamespaceRecord* RecordOf(WorkerId worker, const Digest& space) const;
  // Writes that have waited since before `time` and are not ordered yet.
  uint64_t WritesQueuedBefore(Time time) const;

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

}  // namespace kvtier::daemon
