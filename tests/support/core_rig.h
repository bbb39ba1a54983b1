#pragma once

#include <deque>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "daemon/cache/cache.h"

namespace kvtier::daemon {

// Drives the cache core with modelled tiers, in which a page holds a tag of what was last put
// there. A transfer takes effect only when the test completes it, in any order. The rig fails the
// test if the core delivers a wrong page, writes where something else is in use, leaves its
// budgets, or lets the index list pages that do not hold the segment.
//
// A chain is a string, and the key of each position is the string up to there: "abc" and "abd"
// share two positions.
class CoreRig {
 public:
  static constexpr WorkerId kWorker{1};

  static Site OnGpu(GpuPoolId pool) { return {true, pool}; }

  // Sizes in pages, with no headroom and a roomy index. `ssd` is the size of each store.
  static CacheConfig Pages(uint64_t ram, uint64_t ssd, size_t stores = 1);
  explicit CoreRig(const CacheConfig& config, Shape shape = {.tokens_per_segment = Tokens(1)});

  Cache& cache() { return *cache_; }
  StoreStatus StatusOf(StoreId store = 0) const { return cache_->Status().stores.at(store); }
  void Attach(WorkerId worker, std::optional<std::string> tenant = std::nullopt);
  // Gives the worker a namespace of that tenant's own, now and in every later Attach.
  void AttachAs(WorkerId worker, const std::string& tenant);
  TenantStatus TenantNamed(const std::string& name) const;
  Digest SpaceOf(WorkerId worker) const;
  // Loses RAM, running transfers and uncommitted index changes, and recovers.
  void Crash();
  // A crash, after which the store is empty.
  void LoseStore(StoreId store);
  // Closes a store of the running cache as the daemon does, and opens it again.
  void CloseStore(StoreId store);
  void OpenStore(
      StoreId store, const std::function<void()>& after_row = [] {});
  void Wait(Duration time);

  // These start something. A segment has `pages_of(key)` pages.
  struct Part {
    uint32_t from = 0;
    uint32_t to = UINT32_MAX;
    uint32_t group = 0;
    uint32_t shard = 0;
    uint32_t chain_from = 0;  // Hides the start of the chain from the daemon.
    WorkerId worker = kWorker;
    Site site;
    bool in_one_batch = false;
    bool with_notes = false;  // Each position's is "note of " and its key.
  };
  absl::StatusOr<TransferId> StartPublish(const std::string& chain, Part part);
  absl::StatusOr<TransferId> StartLoad(const std::string& chain, LeaseId lease, Part part);
  absl::StatusOr<TransferId> StartView(const std::string& chain, LeaseId lease, Part part);
  TransferId StartFlush();
  // Up to the size that the rig was made with.
  TransferId StartResize(const StoreSize& size, bool give_back, StoreId store = 0);
  Acquired Acquire(const std::string& chain, uint32_t have = 0, std::string_view request_id = "",
                   WorkerId worker = kWorker, const LoaderPools& pools = {});
  Hit Probe(const std::string& chain, uint32_t have = 0, const LoaderPools& pools = {});
  uint32_t LengthFor(WorkerId worker, const std::string& chain);

  // Completes one waiting transfer, confirmation or commit; false if there is none.
  bool Step(size_t choice = 0);
  void Settle();
  template <typename Finished>
  std::optional<Finished> ResultOf(TransferId id) {
    Collect();
    const auto found = results_.find(id);
    return found == results_.end() ? std::nullopt
                                   : std::optional(std::get<Finished>(found->second));
  }
  bool IsFinished(TransferId id) const { return results_.contains(id); }
  // Fails the test unless an open view's pages are right.
  void CheckView(TransferId view);

  // These run to the end, writes included.
  std::vector<Outcome> Publish(const std::string& chain, Part part);
  std::vector<Outcome> Publish(const std::string& chain) { return Publish(chain, {}); }
  LoadFinished Restore(const std::string& chain, Site site = {});

  void DamageOnSsd(const std::string& key);
  // Its committed row, to damage before a crash.
  SegmentRecord& RowOf(const std::string& key);
  // The keys that the committed indexes list, with their parents.
  std::map<std::string, std::string> Indexed(std::optional<StoreId> store = std::nullopt) const;
  std::optional<std::string> IndexedTenant() const {
    return disks_[0].namespaces.begin()->second.tenant;
  }

  std::function<uint64_t(const std::string&)> pages_of = [](const std::string&) { return 1; };
  uint64_t state_pages = 1;  // Multiplies the pages of the second group, in a shape of one shard.
  bool confirm = true;       // Whether Step confirms staged publishes.
  std::optional<NumaIndex> numa_node;  // For Acquire.
  bool stall_writes = false;
  bool can_punch = true;                 // From the next time that a store is opened.
  bool encodes = false;                  // A segment of several pages takes one less on the SSD.
  std::optional<StoreId> failing_store;  // Fails every order.
  std::optional<StoreId> hung_store;     // Finishes none.
  size_t reads_to_fail = 0;
  size_t writes_to_fail = 0;
  size_t commits_to_fail = 0;
  size_t copies_to_fail = 0;
  size_t recoveries = 0;
  size_t probes = 0;
  size_t batches = 0;
  size_t reads = 0;
  size_t writes = 0;
  size_t copies = 0;

 private:
  using Page = uint64_t;
  struct Call {
    std::string chain;
    uint32_t shard = 0;
    std::vector<SegmentRef> segments;  // With positions in the whole chain.
    std::set<size_t> copied;
    std::optional<GpuPoolId> pool;
  };

  struct Disk {
    std::vector<Page> pages;
    std::vector<int> users;
    std::set<uint64_t> damaged_pages;
    std::map<NamespaceRow, NamespaceRecord> namespaces;
    std::map<SegmentRow, SegmentRecord> segments;
    std::string learned;
    std::vector<IndexChange> uncommitted;
    uint64_t committed = 0;
  };

  void Boot();
  bool Fails(StoreId store, size_t& to_fail) const;
  void Collect();
  void Accept(Order order);
  void Occupy(const Order& order, bool begin);
  void Finish(const CopySegments& order);
  void Finish(const PromoteSegment& order);
  void Finish(const StoreOrder& order);
  void Finish(StoreId store, const ReadSegment& order);
  void Finish(StoreId store, const WriteSegment& order);
  void Finish(StoreId store, const MoveExtents& order);
  void Commit(StoreId store);
  Call CallFor(const std::string& chain, Part part) const;
  std::vector<Page> Content(const std::string& key, uint32_t slot) const;
  std::vector<Page> Content(const Call& call, const SegmentRef& segment) const;

  const CacheConfig config_;
  const Shape shape_;
  std::unique_ptr<Cache> cache_;
  Time now_;
  Time next_failing_commit_;
  uint64_t last_id_ = 0;
  std::map<WorkerId, std::string> tenants_;

  std::vector<Page> ram_;
  std::vector<int> ram_users_;          // Readers, or -1 for a writer.
  std::vector<std::vector<Page>> gpu_;  // By pool.
  std::vector<std::vector<int>> gpu_users_;
  std::vector<Disk> disks_;  // By store.

  std::deque<Order> waiting_;
  std::map<TransferId, Call> calls_;
  std::map<TransferId, Event> results_;
};

}  // namespace kvtier::daemon
