#pragma once

#include <map>
#include <memory>
#include <vector>

#include "absl/container/btree_map.h"
#include "absl/container/btree_set.h"
#include "daemon/cache/promotions.h"
#include "daemon/cache/reads.h"
#include "daemon/cache/segment_refs.h"

namespace kvtier::daemon {

// Restores leased segments, in order of position. A load is a pipeline over a bounded window, so a
// prefix larger than RAM restores too. A view is a load whose copies the worker makes itself: it
// keeps its segments locked until it is closed.
class Loads {
 public:
  Loads(CoreContext& context, Inventory& inventory, SsdTier& ssd, RamSpace& ram, GpuSpace& gpu,
        Reads& reads);

  absl::Status StartLoad(const LoadCall& call, std::shared_ptr<Lease> lease);
  absl::Status StartView(const ViewCall& call, std::shared_ptr<Lease> lease);
  // The segments that StartView would bring, without their extents.
  absl::StatusOr<ViewReady> PlanView(const ViewCall& call, const Lease& lease) const;

  void Complete(const ReadDone& done);
  void Complete(const PromotionDone& done);
  // Cuts every load short where it waits for a store that is out of service.
  void GiveUpOnStores();
  // These two return false if the transfer is not a load or view.
  bool Complete(const CopyDone& done);
  // A load finishes once its running copies have. A view closes at once.
  bool Cancel(TransferId id);

  bool IsOpenView(TransferId id, WorkerId worker) const;
  // Closes the lease's views: those of `worker`, or of every worker. Returns how many there were.
  size_t CloseViews(LeaseId lease, std::optional<WorkerId> worker);
  void CancelAllOf(WorkerId worker);

  // Gives the loads that wait for RAM another try, oldest first.
  void Retry();
  // Call it before looking for idle leases. A lease is not idle while its load waits for RAM.
  void KeepWaitingLeasesActive();

  size_t short_of_ram() const { return short_of_ram_.size(); }
  size_t size() const { return loads_.size(); }

 private:
  // A load waits for its store's share of RAM or, with no value, for any room in RAM. Each tenant
  // has its own queues.
  using Queue = std::pair<std::optional<StoreId>, TenantId>;

  // The items before `fetched` have been locked. Of those, the ones before `delivered` have been
  // handed to a copy, which unlocks them, or to the view.
  struct Load {
    TransferId id{};
    WorkerId worker{};
    LeaseId lease_id{};
    std::shared_ptr<Lease> lease;
    Site site;
    bool in_one_batch = false;
    bool is_view = false;
    bool copied_by_driver = false;
    bool is_open = false;
    bool cancelled = false;
    Time opened;
    std::vector<TransferItem> items;
    size_t fetched = 0;
    size_t delivered = 0;
    size_t ready = 0;  // Items known to be at hand, while it waits to go in one batch.
    size_t end = 0;    // Lowered when the load is cut short.
    size_t first_failed = SIZE_MAX;  // Of the items whose copy failed.
    Shortfall shortfall = Shortfall::kNone;
    Bytes window;
    Bytes copying;
    absl::btree_map<size_t, size_t> batches;  // From a running batch's first item to its end.
    Queue queue;
    RamSpace::Attempts attempts;
    Timings timings;
  };

  void Begin(Load load);
  void Advance(Load& load);
  // Counts the reads that it starts in `started`.
  bool Fetch(Load& load, size_t& started);
  bool Deliver(Load& load);
  static bool IsReady(const Load& load, size_t item);
  const ExtentList& ExtentsOf(const Load& load, const TransferItem& item) const;
  // Sets `pool` for a view of the GPU tier.
  absl::StatusOr<std::vector<TransferItem>> ItemsToView(const ViewCall& call, const Lease& lease,
                                                        std::optional<GpuPoolId>& pool) const;
  void CutShort(Load& load, size_t end, Shortfall why);
  void Unlock(Load& load, size_t from, size_t to);
  void ExpectRead(TransferItem& item, bool expected);
  void TimeBatch(const Load& load, size_t from, size_t to, bool begin);
  // Counts the result too, so call it once.
  LoadFinished Conclude(const Load& load);
  void OpenView(Load& view);
  void Remove(Load& load);

  CoreContext& context_;
  Inventory& inventory_;
  SsdTier& ssd_;
  RamSpace& ram_;
  GpuSpace& gpu_;
  Reads& reads_;
  std::deque<Promotions> promotions_;  // By pool.
  std::map<TransferId, Load> loads_;
  absl::btree_set<std::pair<LeaseId, TransferId>> views_;
  absl::flat_hash_map<WorkerId, size_t> views_by_worker_;
  absl::btree_set<std::pair<Queue, TransferId>> short_of_ram_;
  std::pair<Queue, TransferId> asked_in_turn_;
};

}  // namespace kvtier::daemon
