#include "daemon/cache/ssd/tier.h"

#include <algorithm>

namespace kvtier::daemon {
namespace {

Stores MakeStores(CoreContext& context, Inventory& inventory) {
  Stores stores;
  while (stores.size() < context.config.stores.size())
    stores.emplace_back(context, inventory, stores.size());
  return stores;
}

auto Sum(const Stores& stores, const auto& part) {
  decltype(part(stores.front())) total{};
  for (const Store& store : stores) total += part(store);
  return total;
}

}  // namespace

SsdTier::SsdTier(CoreContext& context, Inventory& inventory)
    : context_(context), inventory_(inventory), stores_(MakeStores(context, inventory)) {}

void SsdTier::Offer(Segment& segment, Occasion occasion, std::optional<Bytes> enough) {
  // A copy on a dead disk must not keep a segment that is in use off the others.
  if (segment.is<RamAndSsd>() && !Serves(segment) && takes_writes())
    Drop(segment, Tally::kEvictedDeviceError);
  if (!segment.is<RamOnly>() || !any_attached()) return;
  const SegmentFacts facts = FactsOf(segment);
  // Room that the tenant has lent out costs it nothing.
  Tenant& tenant = TenantOf(segment);
  const bool is_free =
      !tenant.WouldPassLimit(Resource::kSsd, facts.size.count()) &&
      (HasRoomFor(facts.size) || (context_.tenants.HasRival(tenant) &&
                                  context_.tenants.IsWithinShare(tenant, Resource::kSsd)));
  const Judgement judgement = segment.pinned()
                                  ? Judgement{true, Reason::kAlways}
                                  : inventory_.policy().AdmitToSsd(facts.id, occasion, is_free);
  context_.Log(judgement.yes ? Action::kAdmit : Action::kRefuse, Tier::kSsd, facts, judgement);
  const bool leaving = occasion == Occasion::kLeaving;
  if (judgement.yes) return Queue(segment, leaving, enough);
  if (leaving) context_.counters.Count(Tier::kSsd, Tally::kRefusedByPolicy);
  inventory_.Move(segment, RamOnly{segment.ram(),
                                   leaving ? WriteVerdict::kDeclined : WriteVerdict::kOnProbation});
}

void SsdTier::Queue(Segment& segment, bool demoting, std::optional<Bytes> enough) {
  if (enough == Bytes(0)) return;
  absl::InlinedVector<Segment*, 4> upwards;
  for (Segment* next = &segment; next != nullptr; next = UnwrittenAncestorOf(*next))
    upwards.push_back(next);
  // The head may have been declined because no store can take it. Queueing the whole prompt then
  // gets `segment` declined too, which ends the caller's wait.
  if (upwards.back()->as<RamOnly>().verdict == WriteVerdict::kDeclined) enough.reset();
  Bytes queued;
  for (auto next = upwards.rbegin(); next != upwards.rend() && (!enough || queued < *enough);
       ++next) {
    queued += Padded((*next)->size());
    placement_.Choose(**next).writes.Add(
        {*next, WriteTicket{++last_ticket_},
         context_.tenants.NextWriteTurn(TenantOf(**next), Padded((*next)->size())), context_.now,
         demoting});
  }
}

bool SsdTier::Demote(Segment& segment) {
  if (!takes_writes()) return false;
  const auto is_undecided = [&] {
    return segment.is<RamOnly>() && segment.as<RamOnly>().verdict != WriteVerdict::kDeclined;
  };
  // Only so much of a tenant's is queued at a time. Whichever of its prompts that belongs to, it
  // can leave RAM once written.
  const Bytes window = context_.config.ram / 4;
  if (is_undecided())
    Offer(segment, Occasion::kLeaving, window - std::min(TenantOf(segment).unwritten, window));
  if (segment.is<Queued>()) StoreOf(segment).writes.MarkDemoting(segment);
  return segment.is<Queued>() || is_undecided();
}

void SsdTier::QueueUnwrittenAncestors() {
  if (!any_attached()) return;
  while (Segment* segment = inventory_.Victim(Pool::kUnwrittenAncestors)) Queue(*segment, false);
}

void SsdTier::EndProbation(Bytes kept) {
  while (inventory_.probation_bytes() > kept)
    Offer(*inventory_.Victim(Pool::kProbation), Occasion::kLeaving,
          inventory_.probation_bytes() - kept);
}

bool SsdTier::EndSomeProbation() {
  const Segment* first = any_attached() ? inventory_.Victim(Pool::kProbation) : nullptr;
  if (first == nullptr) return false;
  const Bytes all = inventory_.probation_bytes();
  EndProbation(all - std::min(all, Padded(first->size()) * kStartsInAStep));
  return inventory_.probation_bytes() > Bytes(0);
}

void SsdTier::Dequeue(Segment& segment, Tally why) {
  StoreOf(segment).writes.Remove(segment, why, WriteVerdict::kNone);
}

bool SsdTier::Evict(Segment* victim, Tally why) {
  if (victim != nullptr) StoreOf(*victim).space.Evict(*victim, why);
  return victim != nullptr;
}

void SsdTier::NoteParent(const Node& node) {
  for (const Segment* segment : node.slots) {
    if (segment != nullptr && segment->on_ssd())
      StoreOf(*segment).space.Update(
          SetParent{segment->ssd().row, std::string(node.parent->key())});
  }
}

void SsdTier::SaveNote(const Node& node) {
  Segment* segment = node.at(node.space->first_needed_slot());
  if (segment != nullptr && segment->on_ssd()) StoreOf(*segment).space.SaveNote(*segment);
}

void SsdTier::CompleteRows(const Namespace& space) {
  for (Store& store : stores_) store.space.CompleteRow(space);
}

Bytes SsdTier::PinLimit() const { return (exists() ? capacity() : context_.config.ram) / 2; }

bool SsdTier::SetPinned(Segment& segment, bool pinned) {
  if (pinned && inventory_.pinned_bytes() + Padded(segment.size()) > PinLimit()) return false;
  // The segment could not leave RAM until a store is back.
  if (pinned && !segment.on_ssd() && exists() &&
      std::ranges::none_of(stores_, [](const Store& store) { return store.health.takes_writes(); }))
    return false;
  inventory_.SetPinned(segment, pinned);
  if (segment.on_ssd())
    StoreOf(segment).space.Update(
        SetPin{segment.ssd().row, static_cast<uint32_t>(segment.slot()), pinned});
  if (pinned) Offer(segment, Occasion::kUse);
  return true;
}

void SsdTier::BeginRead(ReadSegment order, StoreId store) {
  stores_[store].health.Begin(StoreHealth::Op::kRead);
  context_.Tell(store, std::move(order));
}

void SsdTier::EndRead(StoreId store, const absl::Status& status) {
  // A damaged segment says nothing against the disk.
  stores_[store].health.End(StoreHealth::Op::kRead,
                            absl::IsDataLoss(status) ? absl::OkStatus() : status);
}

void SsdTier::Complete(const WriteDone& done) {
  StoreOf(inventory_[done.segment]).writes.Complete(done);
}

void SsdTier::Complete(const CommitDone& done) {
  Store& store = stores_[done.store];
  const bool served = store.health.serves();
  store.space.Committed(done.changes);
  store.writes.Complete(done);
  if (done.status.ok()) return;
  if (served) flushes_.GiveUp(store.id, done.status);
  store.sizer.CommitFailed(done.status);
}

void SsdTier::StartFlush(TransferId flush, bool queued_only) {
  if (!queued_only && any_attached()) {
    EndProbation(Bytes(0));
    usage_.SaveAll();
  }
  flushes_.Start(flush, WriteTicket{last_ticket_});
}

void SsdTier::StartResize(TransferId resize, StoreId store, const StoreSize& size,
                          Reclaim reclaim) {
  stores_[store].sizer.Start(resize, size, reclaim);
}

void SsdTier::SetReserve(StoreId store, const absl::Status& status) {
  stores_[store].health.SetReserve(status);
}

void SsdTier::Tick(Duration passed) {
  for (Store& store : stores_)
    store.health.Tick(passed, store.space.committed() < store.space.changes(),
                      store.sizer.is_erasing());
}

void SsdTier::PumpResizes(absl::FunctionRef<bool(StoreId)> evict) {
  for (Store& store : stores_) store.sizer.Pump([&] { return evict(store.id); });
}

bool SsdTier::is_evicting() const {
  return std::ranges::any_of(stores_, [](const Store& store) { return store.sizer.is_evicting(); });
}

void SsdTier::BeginStep() {
  for (Store& store : stores_) store.writes.BeginStep();
}

void SsdTier::PumpWrites() {
  bool again = takes_writes();
  // Ahead of need, so that a publish or a restore seldom waits for a demotion.
  if (again) EndProbation(context_.config.ram / 8 * 7);
  const auto evict_own = [this](const Tenant& tenant) {
    return Evict(victims().Of(tenant), Tally::kEvictedTenantLimit);
  };
  while (std::exchange(again, false)) {
    for (Store& store : stores_) {
      while (const auto entry = store.writes.paused() ? store.writes.TakeOldest() : std::nullopt) {
        placement_.Choose(*entry->segment).writes.Add(*entry);
        again = true;
      }
      const auto find_other_queue = [&](const WriteQueue::Entry& entry) {
        Store* other = placement_.Overflow(store, entry);
        again = again || other != nullptr;
        return other == nullptr ? nullptr : &other->writes;
      };
      store.writes.Pump({find_other_queue, evict_own});
    }
  }
  flushes_.Pump();
}

StoreSet SsdTier::serving() const {
  return Sum(stores_, [](const Store& store) {
    return StoreSet{store.health.serves() ? 1U : 0} << store.id;
  });
}

bool SsdTier::any_attached() const {
  return std::ranges::any_of(stores_, [](const Store& store) { return store.health.attached(); });
}

bool SsdTier::takes_writes() const {
  return std::ranges::any_of(stores_, [](const Store& store) { return !store.writes.paused(); });
}

bool SsdTier::HasRoomFor(Bytes size) const {
  const bool any_writes = takes_writes();
  return std::ranges::any_of(stores_, [&](const Store& store) {
    return !(any_writes && store.writes.paused()) && store.writes.HasRoomFor(size);
  });
}

std::optional<bool> SsdTier::IsFree(Bytes size) const {
  return takes_writes() ? std::optional(HasRoomFor(size)) : std::nullopt;
}

bool SsdTier::working() const {
  return std::ranges::any_of(stores_, [this](const Store& store) {
    return store.writes.expects_completion() || (store.writes.has_queued() && takes_writes());
  });
}

size_t SsdTier::stuck_reads() const {
  return Sum(stores_, [](const Store& store) { return store.health.stuck_reads(); });
}

uint64_t SsdTier::QueuedBefore(Time time) const {
  return Sum(stores_, [&](const Store& store) { return store.writes.QueuedBefore(time); });
}

Bytes SsdTier::unwritten() const {
  return Sum(stores_, [](const Store& store) { return store.writes.unwritten(); });
}

Bytes SsdTier::used() const {
  return Sum(stores_, [](const Store& store) { return store.space.used(); });
}

Bytes SsdTier::capacity() const {
  return Sum(stores_, [](const Store& store) { return store.space.size().data; });
}

std::vector<StoreStatus> SsdTier::Status() const {
  std::vector<StoreStatus> status;
  for (const Store& store : stores_) {
    status.push_back({.condition = store.health.condition(),
                      .reason = store.health.reason(),
                      .attached = store.health.attached(),
                      .write_error = store.writes.last_error(),
                      .segments = inventory_.totals(store.id).segments,
                      .capacity = store.space.size().data,
                      .used = store.space.used(),
                      .index_used = store.space.index_used(),
                      .pinned = inventory_.totals(store.id).pinned,
                      .erasing = store.space.erasing(),
                      .excess = store.space.excess()});
  }
  return status;
}

}  // namespace kvtier::daemon
