#pragma once

#include <optional>
#include <utility>

#include "absl/container/btree_map.h"
#include "absl/container/btree_set.h"
#include "daemon/cache/ssd/tier.h"
#include "daemon/cache/victims.h"
#include "storage/arena_allocator.h"

namespace kvtier::daemon {

// Accounts for the RAM tier's memory, and evicts to make room in it.
class RamSpace {
 public:
  // What room is wanted for. That decides what may be evicted for it.
  enum class Purpose {
    kReadAhead,  // Evicts no segment's last copy.
    kSample,     // Evicts no leased segment.
    kPublish,    // Evicts leased segments that the SSD holds, once no write is left to wait for.
    kLoad,       // Evicts those at once.
  };

  // Why there is no room.
  enum class Lack {
    kForNow,   // Running transfers will free some; ask again after each completion.
    kForGood,  // All that the tenant may take is leased, viewed, or the head of a chain in a
               // publish.
  };

  // What one transfer has tried so far to get room. The transfer passes it to each Claim.
  struct Attempts {
    WorkerId worker{};
    std::optional<NumaIndex> numa_node;  // Where it wants the room.
    bool asked_for_idle_claims = false;
    bool queued_unwritten_ancestors = false;
    std::optional<Time> lacking_since;
    std::optional<Time> waiting_for_write_since;
    std::optional<Time> waiting_for_lender_since;

    // How long the claim that has just succeeded had to wait.
    Duration TakeWait(Time now) {
      return now - std::exchange(lacking_since, std::nullopt).value_or(now);
    }
  };

  RamSpace(CoreContext& context, Inventory& inventory, SsdTier& ssd)
      : context_(context),
        inventory_(inventory),
        ssd_(ssd),
        allocator_(context.config.ram, context.config.numa_nodes) {}

  // Asks the policy, if a new segment would cost another its last copy.
  bool Admits(Tenant& tenant, const SegmentFacts& offered, std::optional<NumaIndex> numa_node);
  // Allocates, evicting if need be. Eviction can free any segment or node without a lease or hold.
  std::variant<ExtentList, Lack> Claim(Tenant& tenant, Bytes size, Purpose purpose,
                                       Attempts& attempts);
  // Gives back what Claim gave and no segment took.
  void Unclaim(Tenant& tenant, const ExtentList& extents);
  // The claimed `extents` now hold the segment's bytes.
  void Filled(Segment& segment, ExtentList extents, Tally how);
  // Gives the segment's RAM back.
  void Vacate(Segment& segment);
  Victims victims(Pool pool = Pool::kRam) const { return {context_.tenants, inventory_, pool}; }
  // Does nothing, and returns false, for a null `victim`.
  bool Evict(Segment* victim, Tally why);

  // The workers whose transfers have lacked room since the last call, each with the tenants that
  // owe it room, its own among them; see idle_claims.h.
  using Starved = absl::btree_map<WorkerId, absl::btree_set<TenantId>>;
  Starved TakeStarved() {
    has_news_ = false;
    return std::exchange(starved_, {});
  }
  // Whether one of those transfers asks for the first time, and must be tried again after that
  // call.
  bool has_news() const { return has_news_; }

  // Bracket work that occupies RAM and ends by itself: a read, a copy, a staged publish.
  void BeginWork(Tenant& tenant) {
    ++running_;
    ++tenant.running;
  }
  void EndWork(Tenant& tenant) {
    --running_;
    --tenant.running;
  }
  // Whether such work, or a write to the SSD, is under way.
  bool expects_completion() const { return running_ > ssd_.stuck_reads() || ssd_.working(); }

  // A view is usually closed within moments, so a load waits for views that were opened lately.
  void ViewOpened() {
    ++open_views_;
    last_view_opened_ = context_.now;
  }
  void ViewClosed() { --open_views_; }

  Bytes used() const { return allocator_.used(); }
  Bytes capacity() const { return allocator_.capacity(); }

 private:
  // The policy chooses its victims regardless of their NUMA node. So a full cache can give a worker
  // room on its own node only if it evicts a little early, and leaves this much free on the others.
  Bytes Slack() const { return allocator_.nodes() > 1 ? capacity() / 32 : Bytes(0); }
  void MakeRoomOn(NumaIndex node, const Need& need, Purpose purpose);
  Victims::Choice VictimFor(const Need& need, Purpose purpose, Attempts& attempts);
  bool PublishShouldWait(const Tenant& tenant, const Victims::Choice& choice, Attempts& attempts);
  Lack LackFor(const Need& need, const Victims::Choice& choice, Purpose purpose,
               Attempts& attempts);
  void NoteStarved(WorkerId worker, const Need& need, bool passed_over);
  void Free(Tenant& tenant, const ExtentList& extents);

  CoreContext& context_;
  Inventory& inventory_;
  SsdTier& ssd_;
  ArenaAllocator allocator_;
  size_t running_ = 0;
  size_t open_views_ = 0;
  Time last_view_opened_;
  Starved starved_;
  bool has_news_ = false;
};

}  // namespace kvtier::daemon
