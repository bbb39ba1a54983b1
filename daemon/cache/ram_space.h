#pragma once

#include <optional>
#include <utility>

#include "daemon/cache/write_behind.h"
#include "storage/extent_allocator.h"

namespace kvtier::daemon {

// Accounts for the arena, and evicts to make room in it.
class RamSpace {
 public:
  enum class Purpose {
    kReadAhead,  // Takes only room that costs no stored segment.
    kSample,     // Never pushes a leased segment back to the SSD.
    kPublish,    // Pushes leased segments back to the SSD once no write is left to wait for.
    kLoad,       // Does so at once.
  };

  // Why there is no room.
  enum class Lack {
    kForNow,    // Running transfers will free some; ask again after each completion.
    kForWrite,  // The same, and what it waits for is the write of RAM's next victim.
    kForGood,   // All of it is leased, viewed, or the head of a chain that is being published.
  };

  // Remembers since when one transfer has had to wait for other chains' writes.
  struct Patience {
    WorkerId worker{};
    bool asked_for_idle_claims = false;
    std::optional<Time> waiting_since;
    bool retried_stranded = false;
    std::optional<Time> lacking_since;

    // How long the claim that has just succeeded had to wait.
    Duration TakeWait(Time now) {
      return now - std::exchange(lacking_since, std::nullopt).value_or(now);
    }
  };

  RamSpace(CoreContext& context, Inventory& inventory, WriteBehind& writes, const SsdHealth& health)
      : context_(context),
        inventory_(inventory),
        writes_(writes),
        health_(health),
        allocator_(context.config.ram) {}

  // Asks the policy, if a new segment would cost another its last copy.
  bool Admits(const SegmentFacts& offered);
  // Eviction can free any segment or node that has no lease or hold.
  std::variant<ExtentList, Lack> Claim(Bytes size, Purpose purpose, Patience& patience);
  // The segment's `ram_extents` now hold its bytes. The caller settles it.
  void Filled(Segment& segment, Tally how);
  // Gives its `ram_extents` back. May free the segment.
  void Vacate(Segment& segment);
  // Gives back what Claim gave and no segment took.
  void Unclaim(const ExtentList& extents);
  bool EvictOne(Tally why);

  // A worker whose transfer has found nothing to evict since the last call; see idle_claims.h.
  struct Starved {
    WorkerId worker;
    bool is_news;  // It waits only for this answer.
  };
  std::optional<Starved> TakeStarved() { return std::exchange(starved_, std::nullopt); }
  bool has_news() const { return starved_ && starved_->is_news; }

  // Bracket work that occupies RAM and ends by itself: a read, a copy, a staged publish.
  void BeginWork() { ++running_; }
  void EndWork() { --running_; }

  // A view is usually closed within moments, so a load waits for those that have not lain idle.
  void ViewOpened() {
    ++open_views_;
    last_view_opened_ = context_.now;
  }
  void ViewClosed() { --open_views_; }

  Bytes used() const { return allocator_.used(); }
  Bytes capacity() const { return allocator_.capacity(); }

 private:
  Lack LackFor(Purpose purpose, Patience& patience);
  void Evict(Segment& victim, Tally why);

  CoreContext& context_;
  Inventory& inventory_;
  WriteBehind& writes_;
  const SsdHealth& health_;
  ExtentAllocator allocator_;
  size_t running_ = 0;
  size_t open_views_ = 0;
  Time last_view_opened_;
  std::optional<Starved> starved_;
};

}  // namespace kvtier::daemon
