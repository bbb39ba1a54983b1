#pragma once

#include <map>
#include <vector>

#include "absl/container/btree_map.h"
#include "absl/container/btree_set.h"
#include "daemon/cache/chains.h"
#include "daemon/cache/idle_claims.h"
#include "daemon/cache/ram_space.h"
#include "daemon/cache/segment_refs.h"

namespace kvtier::daemon {

// Publishes in progress, each of which is called a hold. A hold counts as a child of its chain's
// last node, so the chain cannot evict its own ancestors. It works in rounds: stage segments in up
// to half of RAM, wait for the worker's confirmation, make them visible. Confirmed segments can go
// to the SSD and leave RAM, so a publish larger than RAM streams through it.
class Holds {
 public:
  Holds(CoreContext& context, Inventory& inventory, SsdTier& ssd, RamSpace& ram, Chains& chains)
      : context_(context), inventory_(inventory), ssd_(ssd), ram_(ram), chains_(chains) {}

  absl::Status Begin(const PublishCall& call, Namespace& space);
  // Does nothing unless the hold waits for a confirmation.
  void Confirm(TransferId id);

  void Complete(const CopyDone& done);
  // Discards what is not confirmed. The publish finishes once its running copies have.
  void Cancel(TransferId id);
  void CancelAllOf(WorkerId worker);
  void CancelExpired();
  void CancelOutdated();
  // Appends the holds that have been idle since `before`, unless they belong to `except`.
  void ListIdle(WorkerId except, Time before, std::vector<IdleClaim>& claims) const;

  // Gives the holds that wait for RAM another try, each tenant's oldest first.
  void Retry();

  size_t short_of_ram() const { return short_of_ram_.size(); }
  size_t size() const { return holds_.size(); }

 private:
  enum class Step { kStaging, kAwaitingConfirmation, kAbandoned };

  // Of the items before `next`, those from `confirmed` on that have a segment are staged.
  struct Hold {
    TransferId id{};
    WorkerId worker{};
    uint32_t shard = 0;
    Time deadline;
    std::vector<Node*> chain;
    size_t added_nodes = 0;
    std::vector<TransferItem> items;
    std::vector<Outcome> outcomes;  // In the request's order.
    CopyWindow window;
    Step step = Step::kStaging;
    size_t confirmed = 0;
    size_t next = 0;
    std::optional<Outcome> refusal;  // Once one segment is refused, so are those after it.
    Bytes staged;
    Bytes copying;
    absl::btree_map<size_t, Bytes> batches;
    RamSpace::Attempts attempts;
    Time last_active;
    // By item: new RAM copies of segments that the SSD holds but does not serve.
    absl::btree_map<size_t, ExtentList> refills;
    std::vector<std::pair<uint32_t, Note>> notes;  // By position.

    Namespace& space() const { return *chain.front()->space; }
    Tenant& tenant() const { return space().tenant(); }
  };

  using Waiting = std::pair<TenantId, TransferId>;
  static Waiting WaitingOf(const Hold& hold) { return {hold.tenant().id, hold.id}; }

  enum class Staging { kDone, kRoundIsFull, kShortOfRam };

  absl::Status CheckItems(const PublishCall& call, const std::vector<TransferItem>& items) const;
  absl::Status CheckNotes(const PublishCall& call) const;
  void Advance(Hold& hold);
  Staging StageNext(Hold& hold, CopySegments& batch);
  Segment* StoredCopy(const Hold& hold, const TransferItem& item);
  // Evicts until there are fewer entries than the cap; false if too many are in use.
  bool MakeRoomForEntry(const Hold& hold);
  void Refill(Hold& hold);
  void AddNotes(Hold& hold);
  void UseChain(const Hold& hold);
  void Finish(Hold& hold);
  void NoteRefused(const Namespace& space, std::string_view key);
  void Answer(TransferId id, std::vector<Outcome> outcomes);

  CoreContext& context_;
  Inventory& inventory_;
  SsdTier& ssd_;
  RamSpace& ram_;
  Chains& chains_;
  std::map<TransferId, Hold> holds_;
  size_t added_nodes_ = 0;
  absl::btree_set<std::pair<Time, TransferId>> by_deadline_;
  absl::btree_set<Waiting> short_of_ram_;
  Waiting asked_in_turn_;
};

}  // namespace kvtier::daemon
