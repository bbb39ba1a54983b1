#pragma once

#include <deque>
#include <memory>
#include <utility>
#include <vector>

#include "absl/container/btree_set.h"
#include "absl/container/flat_hash_map.h"
#include "daemon/cache/chains.h"
#include "daemon/cache/hit_rules.h"
#include "daemon/cache/idle_claims.h"

namespace kvtier::daemon {

// Keeps a hit's segments in the cache for as long as it lives. Running loads share its ownership,
// so it can outlive its entry in the table.
class Lease {
 public:
  Lease(Inventory& inventory, const Namespace& in, uint32_t from, std::vector<PlacedSegment> needed,
        Reach of_loaders);
  ~Lease();
  Lease(const Lease&) = delete;
  Lease& operator=(const Lease&) = delete;

  // The first of `segments` at or after `position`.
  std::vector<PlacedSegment>::const_iterator From(uint32_t position) const;
  Segment* Find(uint32_t position, size_t slot) const;
  // Each token counts once, however many shards and calls restore it.
  void CountRestore(const LoadFinished& result, CoreContext& context);
  // What has not been restored by now will not be.
  void CountExpiry(CacheCounters& counters);

  const Namespace& space;
  const uint32_t have;
  const std::vector<PlacedSegment> segments;
  const Reach reach;
  const Hit hit;
  // Of reads ahead that finished before any load waited for them.
  Timings unclaimed_timings;
  Time last_active;
  bool is_loan = false;  // It serves no request, so nothing counts it; see Cache::Lend.
  std::optional<NumaIndex> numa_node;  // Where to read ahead to.
  // The part of its read-ahead that has not been started yet.
  uint32_t ahead_from = 0;
  Bytes ahead_left;

 private:
  Inventory& inventory_;
  uint32_t restored_length_ = have;
  bool fell_short_ = false;
};

// The leases that workers can name.
class Leases {
 public:
  Leases(CoreContext& context, Inventory& inventory, const SsdTier& ssd, Chains& chains)
      : context_(context), inventory_(inventory), ssd_(ssd), chains_(chains) {}

  struct Grant {
    Acquired answer;
    bool is_new = false;
    LeaseId replaced{};                  // The same request's earlier lease, for the caller to end.
    Segment* declined_on_ssd = nullptr;  // A declined segment that only the SSD has.
  };

  absl::StatusOr<Grant> Acquire(const AcquireCall& call, Namespace& space);
  bool Renews(const AcquireCall& call, const Namespace& space) const;
  // Fails unless the segment, which may be null, can be served.
  absl::Status Lend(WorkerId worker, const Namespace& space, Segment* segment, LeaseId id);
  std::shared_ptr<Lease> Find(LeaseId id) const;
  bool IsOwner(WorkerId worker, LeaseId id) const;
  void End(LeaseId id);

  // Each returns leases for the caller to end.
  std::vector<LeaseId> Expired() const;
  std::vector<LeaseId> Outdated() const;
  std::vector<LeaseId> ForgetWorker(WorkerId worker);

  // Appends the leases that have been idle since `before`, unless they belong to `except`.
  void ListIdle(WorkerId except, Time before, std::vector<IdleClaim>& claims) const;

  size_t size() const { return entries_.size(); }

 private:
  using Fingerprint = size_t;

  struct Entry {
    std::shared_ptr<Lease> lease;
    WorkerId owner;
    Fingerprint arguments;
    Time expiry;
    Decline declined;
    Miss miss;
  };

  struct WorkerState {
    absl::btree_set<LeaseId> leases;
    // The latest request ids, oldest first, and the lease that each was last given.
    std::deque<Fingerprint> request_order;
    absl::flat_hash_map<Fingerprint, LeaseId> requests;
    Time prefills_end;  // An estimate of when it will have computed all that it has missed.
  };

  void SetExpiry(LeaseId id, Entry& entry, Duration lease_time);
  Decline Route(const AcquireCall& call, const Namespace& space,
                const std::vector<RouteOption>& options, bool repeated, uint32_t& length);
  void Use(const Namespace& space, const std::vector<Node*>& chain, uint32_t have,
           const std::vector<PlacedSegment>& stored);
  void Pass(const Namespace& space, const std::vector<Node*>& chain, uint32_t stored);
  void NotePrefill(WorkerState& worker, const Namespace& space, size_t from, size_t to);
  static void Remember(WorkerState& worker, Fingerprint request, LeaseId lease);

  CoreContext& context_;
  Inventory& inventory_;
  const SsdTier& ssd_;
  Chains& chains_;
  absl::flat_hash_map<LeaseId, Entry> entries_;
  absl::flat_hash_map<WorkerId, WorkerState> workers_;
  absl::btree_set<std::pair<Time, LeaseId>> by_expiry_;
};

}  // namespace kvtier::daemon
