#include "daemon/cache/holds.h"

#include <algorithm>
#include <utility>

#include "base/errors.h"
#include "base/limits.h"
#include "base/size_text.h"

namespace kvtier::daemon {

absl::Status Holds::CheckItems(const PublishCall& call,
                               const std::vector<TransferItem>& items) const {
  for (const TransferItem& item : items) {
    const SegmentRef& ref = item.ref;
    const auto refuse = [&](const std::string& why) {
      return Invalid("{}[{}]: {}", call.field, item.request_index, why);
    };
    if (ref.position >= call.chain.keys.size()) {
      return refuse(fmt::format("position is {}, but the chain has {} keys", ref.position,
                                call.chain.keys.size()));
    }
    if (ref.size == Bytes(0)) return refuse("the payload is empty");
    if (ref.size > kMaxSegmentBytes) {
      return refuse(fmt::format("the segment has {} bytes; the limit is {}", ref.size.count(),
                                FormatSize(kMaxSegmentBytes)));
    }
    if (ref.size > ram_.capacity()) {
      return refuse(
          fmt::format("the segment of {} bytes is larger than the RAM tier of {}; use fewer tokens "
                      "per segment or raise --ram",
                      ref.size.count(), FormatSize(ram_.capacity())));
    }
  }
  return absl::OkStatus();
}

absl::Status Holds::CheckNotes(const PublishCall& call) const {
  if (!call.notes.empty() && !context_.config.keeps_notes)
    return absl::FailedPreconditionError("notes: the daemon runs without --keep-notes");
  for (size_t i = 0; i < call.notes.size(); ++i) {
    const auto& [position, data] = call.notes[i];
    if (position >= call.chain.keys.size())
      return Invalid("notes[{}]: position is {}, but the chain has {} keys", i, position,
                     call.chain.keys.size());
    if (data.empty() || data.size() > kMaxNoteBytes)
      return Invalid("notes[{}]: data has {} bytes; it must have 1 to {}", i, data.size(),
                     kMaxNoteBytes);
  }
  return absl::OkStatus();
}

absl::Status Holds::Begin(const PublishCall& call, Namespace& space) {
  KVTIER_RETURN_IF_ERROR(CheckShard(space.shape(), call.shard));
  KVTIER_ASSIGN_OR_RETURN(std::vector<TransferItem> items,
                          ItemsByPosition(space.shape(), call.segments, call.field));
  KVTIER_RETURN_IF_ERROR(CheckItems(call, items));
  KVTIER_RETURN_IF_ERROR(CheckNotes(call));
  const KeySpan keys = call.chain.keys;
  KVTIER_ASSIGN_OR_RETURN(std::vector<Node*> chain, chains_.Find(space, keys));

  context_.NoteActive(space.tenant());
  for (const SegmentRef& segment : call.segments) context_.counters.offered += segment.size;

  // New nodes cannot be evicted while held, so holds together get half of the cap. A chain that
  // needs more keeps its head.
  size_t added = 0;
  for (size_t i = 0; i < chain.size(); ++i) {
    if (chain[i] != nullptr) continue;
    if (added_nodes_ + added >= context_.config.max_entries / 2) {
      NoteRefused(space, keys[i]);
      chain.resize(i);
    } else {
      chain[i] = &inventory_.AddNode(space, keys[i]);
      ++added;
    }
  }
  std::vector outcomes(call.segments.size(), Outcome::kAbandoned);
  for (; !items.empty() && items.back().ref.position >= chain.size(); items.pop_back())
    outcomes[items.back().request_index] = Outcome::kNoRoom;
  if (chain.empty()) {
    Answer(call.transfer, std::move(outcomes));
    return absl::OkStatus();
  }
  added_nodes_ += added;
  inventory_.policy().Offered({space.id(), keys});
  chains_.Link(chain);
  inventory_.AddDependant(*chain.back());
  by_deadline_.emplace(call.deadline, call.transfer);
  Hold& hold =
      holds_[call.transfer] = {call.transfer,    call.worker,         call.shard,
                               call.deadline,    std::move(chain),    added,
                               std::move(items), std::move(outcomes), {context_.config, call.site}};
  hold.attempts = {call.worker, call.site.numa_node};
  for (const auto& [position, data] : call.notes) {
    if (position < hold.chain.size() && space.NoteOf(*hold.chain[position]) == nullptr)
      hold.notes.emplace_back(position, std::make_shared<std::string>(data));
  }
  Advance(hold);
  return absl::OkStatus();
}

void Holds::Advance(Hold& hold) {
  short_of_ram_.erase(WaitingOf(hold));
  hold.last_active = context_.now;
  Staging last = Staging::kDone;
  const auto can_stage = [&] {
    return hold.step == Step::kStaging && hold.next < hold.items.size() && last == Staging::kDone;
  };
  // Each batch that completes starts up to two, so a window of small segments soon fills.
  for (const size_t most = hold.batches.size() + 2;
       can_stage() && hold.batches.size() < most &&
       hold.window.HasRoom(hold.batches.size(), hold.copying);) {
    CopySegments batch{hold.id, Direction::kFromWorker, hold.next};
    batch.flow = hold.tenant().flow();
    const Bytes before = hold.copying;
    while (can_stage() && hold.copying - before < hold.window.batch() &&
           batch.items.size() < kStartsInAStep)
      last = StageNext(hold, batch);
    if (batch.items.empty()) continue;
    hold.batches.emplace(batch.batch, hold.copying - before);
    context_.orders.emplace_back(std::move(batch));
  }
  if (!hold.batches.empty() || hold.step == Step::kAwaitingConfirmation) return;

  if (hold.step == Step::kStaging && hold.staged > Bytes(0)) {
    hold.step = Step::kAwaitingConfirmation;
    context_.Notify(hold.id, PublishStaged{hold.next == hold.items.size()});
  } else if (last == Staging::kShortOfRam) {
    short_of_ram_.insert(WaitingOf(hold));
  } else {
    Finish(hold);
  }
}

// If the index gives a segment another size than the worker does, its row is damaged and is
// dropped.
Segment* Holds::StoredCopy(const Hold& hold, const TransferItem& item) {
  const Node& node = *hold.chain[item.ref.position];
  Segment* stored = node.StoredAt(node.space->SlotOf(item.ref.group, hold.shard));
  if (stored == nullptr || !stored->is<SsdOnly>() || !stored->ssd().unverified ||
      stored->size() == item.ref.size)
    return stored;
  ssd_.Drop(*stored, Tally::kEvictedDamaged);
  return nullptr;
}

Holds::Staging Holds::StageNext(Hold& hold, CopySegments& batch) {
  TransferItem& item = hold.items[hold.next];
  Node& node = *hold.chain[item.ref.position];
  const size_t slot = node.space->SlotOf(item.ref.group, hold.shard);
  const Segment* stored = StoredCopy(hold, item);
  const bool refill = stored != nullptr && stored->is<SsdOnly>() &&
                      stored->size() == item.ref.size &&
                      (stored->as<SsdOnly>().being_recomputed || !ssd_.Serves(*stored));
  const auto settle_as = [&](Outcome outcome) {
    hold.outcomes[item.request_index] = refill ? Outcome::kDuplicate : outcome;
    if (outcome == Outcome::kNoRoom || outcome == Outcome::kDeclined) {
      hold.refusal = outcome;
      NoteRefused(*node.space, node.key());
    }
    ++hold.next;
    return Staging::kDone;
  };
  if (stored != nullptr && !refill) return settle_as(Outcome::kDuplicate);
  if (node.at(slot) != nullptr && node.at(slot)->is<Staged>())
    return settle_as(Outcome::kBeingPublished);
  const Bytes size = Padded(item.ref.size);
  if (hold.staged > Bytes(0) && hold.staged + size > ram_.capacity() / 2)
    return Staging::kRoundIsFull;
  if (hold.refusal) return settle_as(*hold.refusal);
  if (!MakeRoomForEntry(hold)) return settle_as(Outcome::kNoRoom);
  const bool stands_for_prefix = node.space->RuleOf(slot) != HitRule::kEverySegment;
  if (!ram_.Admits(hold.tenant(),
                   {.space = node.space->id(),
                    .key = node.key(),
                    .size = size,
                    .stands_for_prefix = stands_for_prefix},
                   hold.attempts.numa_node)) {
    if (!stands_for_prefix) return settle_as(Outcome::kDeclined);
    // A refusal would end the publish, though the rest may be worth storing. So an unwanted window
    // or snapshot is taken, in short rounds: those of one round then make room for the next.
    if (hold.staged >= ram_.capacity() / 16) return Staging::kRoundIsFull;
  }

  auto claim = ram_.Claim(hold.tenant(), size, RamSpace::Purpose::kPublish, hold.attempts);
  if (const auto* lack = std::get_if<RamSpace::Lack>(&claim)) {
    return *lack == RamSpace::Lack::kForNow ? Staging::kShortOfRam : settle_as(Outcome::kNoRoom);
  }
  const ExtentList& extents = std::get<ExtentList>(claim);
  if (refill) {
    hold.refills[hold.next] = extents;
  } else {
    item.segment = &inventory_.Create(node, slot, item.ref.size);
    inventory_.Move(*item.segment, Staged{extents});
  }
  batch.waited += hold.attempts.TakeWait(context_.now);
  if (hold.staged == Bytes(0)) ram_.BeginWork(hold.tenant());
  hold.staged += size;
  hold.copying += size;
  batch.items.push_back({item.request_index, item.ref.size, extents});
  ++hold.next;
  return Staging::kDone;
}

// Room for the hold's new nodes is made as it reaches them, so that no one call evicts for all.
bool Holds::MakeRoomForEntry(const Hold& hold) {
  const size_t ahead = std::min<size_t>(
      hold.added_nodes, hold.items.back().ref.position - hold.items[hold.next].ref.position);
  const Need need{hold.tenant(), Resource::kEntries, 1};
  // Notes can pass the cap by far, which later segments then work off.
  constexpr size_t kMostEvictions = 128;
  for (size_t evicted = 0;
       evicted < kMostEvictions && inventory_.entries(ahead) >= context_.config.max_entries;
       ++evicted) {
    Segment* on_ssd = ssd_.victims().For(need).segment;
    const auto is_own = [&](const Segment* victim) {
      return victim == nullptr || &TenantOf(*victim) == &need.tenant;
    };
    Segment* in_ram = is_own(on_ssd) ? ram_.victims().For(need).segment : nullptr;
    // Taking another tenant's spare RAM copy would free no entry.
    const bool from_ram = on_ssd == nullptr || (!is_own(in_ram) && !in_ram->on_ssd());
    if (!(from_ram ? ram_.Evict(in_ram, Tally::kEvictedEntryLimit)
                   : ssd_.Evict(on_ssd, Tally::kEvictedEntryLimit)))
      return false;
  }
  return true;
}

void Holds::Complete(const CopyDone& done) {
  if (!done.succeeded) Cancel(done.transfer);
  Hold& hold = holds_.at(done.transfer);
  hold.copying -= hold.batches.extract(done.batch).mapped();
  Advance(hold);
}

void Holds::Confirm(TransferId id) {
  const auto found = holds_.find(id);
  if (found == holds_.end() || found->second.step != Step::kAwaitingConfirmation) return;
  Hold& hold = found->second;
  for (size_t i = hold.confirmed; i < hold.next; ++i) {
    Segment* segment = std::exchange(hold.items[i].segment, nullptr);
    if (segment == nullptr) continue;
    hold.outcomes[hold.items[i].request_index] = Outcome::kStored;
    inventory_.policy().Add(FactsOf(*segment));
    ram_.Filled(*segment, segment->ram(), Tally::kAdmittedPublish);
  }
  Refill(hold);
  hold.confirmed = hold.next;
  hold.staged = {};
  hold.step = Step::kStaging;
  ram_.EndWork(hold.tenant());
  AddNotes(hold);
  UseChain(hold);
  Advance(hold);
}

// The segment may have been read, or have gone, since its refill was staged.
void Holds::Refill(Hold& hold) {
  for (auto& [index, extents] : std::exchange(hold.refills, {})) {
    const TransferItem& item = hold.items[index];
    Segment* segment = StoredCopy(hold, item);
    if (segment == nullptr || !segment->is<SsdOnly>() || segment->size() != item.ref.size) {
      ram_.Unclaim(hold.tenant(), extents);
      if (segment != nullptr) hold.outcomes[item.request_index] = Outcome::kDuplicate;
      continue;
    }
    hold.outcomes[item.request_index] = Outcome::kStored;
    ram_.Filled(*segment, std::move(extents), Tally::kAdmittedPublish);
  }
}

// Notes may pass the cap on entries by an eighth, until later segments make room.
void Holds::AddNotes(Hold& hold) {
  const size_t most_entries = context_.config.max_entries + context_.config.max_entries / 8;
  std::erase_if(hold.notes, [&](const std::pair<uint32_t, Note>& note) {
    const Node& node = *hold.chain[note.first];
    if (node.segments == 0 || inventory_.entries() >= most_entries) return false;
    if (hold.space().NoteOf(node) == nullptr) {
      inventory_.SetNote(node, note.second);
      ssd_.SaveNote(node);
    }
    return true;
  });
}

// The shard's full-attention segments, and those of other groups that the publish names.
void Holds::UseChain(const Hold& hold) {
  const Namespace& space = hold.space();
  const std::vector<Group>& groups = space.shape().groups;
  std::vector<Segment*> used;
  const auto use = [&](size_t position, size_t group) {
    if (Segment* segment = hold.chain[position]->StoredAt(space.SlotOf(group, hold.shard)))
      used.push_back(segment);
  };
  auto item = hold.items.begin();
  for (size_t position = 0; position < hold.chain.size(); ++position) {
    for (size_t group = 0; group < groups.size(); ++group) {
      if (groups[group].rule == HitRule::kEverySegment) use(position, group);
    }
    for (; item != hold.items.end() && item->ref.position == position; ++item) {
      if (groups[item->ref.group].rule != HitRule::kEverySegment) use(position, item->ref.group);
    }
  }
  chains_.Use(used);
}

void Holds::Finish(Hold& hold) {
  for (size_t i = hold.confirmed; i < hold.next; ++i) {
    if (hold.items[i].segment != nullptr) ram_.Vacate(*hold.items[i].segment);
  }
  for (const auto& [index, extents] : hold.refills) ram_.Unclaim(hold.tenant(), extents);
  if (hold.staged > Bytes(0)) ram_.EndWork(hold.tenant());
  if (hold.step == Step::kStaging) AddNotes(hold);
  if (hold.step == Step::kStaging && hold.confirmed == 0) UseChain(hold);  // All were duplicates.
  // A lookup asks only why the first missing position is missing.
  const auto abandoned = std::ranges::find(
      hold.items, Outcome::kAbandoned,
      [&](const TransferItem& item) { return hold.outcomes[item.request_index]; });
  if (abandoned != hold.items.end())
    NoteRefused(hold.space(), hold.chain[abandoned->ref.position]->key());
  inventory_.RemoveDependant(*hold.chain.back());
  added_nodes_ -= hold.added_nodes;
  const TransferId id = hold.id;
  Answer(id, std::move(hold.outcomes));
  by_deadline_.erase({hold.deadline, id});
  holds_.erase(id);
}

void Holds::NoteRefused(const Namespace& space, std::string_view key) {
  context_.departures.Note(space.record.digest, key, MissReason::kNotAdmitted, context_.now);
}

void Holds::Answer(TransferId id, std::vector<Outcome> outcomes) {
  CacheCounters& counters = context_.counters;
  counters.Count(Tier::kRam, Tally::kRefusedNoRoom,
                 std::count(outcomes.begin(), outcomes.end(), Outcome::kNoRoom));
  counters.Count(Tier::kRam, Tally::kRefusedAbandoned,
                 std::count(outcomes.begin(), outcomes.end(), Outcome::kAbandoned));
  counters.Count(Tier::kRam, Tally::kRefusedByPolicy,
                 std::count(outcomes.begin(), outcomes.end(), Outcome::kDeclined));
  context_.Notify(id, PublishFinished{std::move(outcomes)});
}

void Holds::Cancel(TransferId id) {
  const auto found = holds_.find(id);
  if (found == holds_.end() || found->second.step == Step::kAbandoned) return;
  Hold& hold = found->second;
  hold.step = Step::kAbandoned;
  by_deadline_.erase({hold.deadline, id});
  if (!hold.batches.empty()) context_.Notify(id, Abandoned{});
  Advance(hold);
}

void Holds::CancelAllOf(WorkerId worker) {
  for (auto next = holds_.begin(); next != holds_.end();) {
    const Hold& hold = (next++)->second;
    if (hold.worker == worker) Cancel(hold.id);
  }
}

void Holds::CancelExpired() {
  while (!by_deadline_.empty() && by_deadline_.begin()->first <= context_.now) {
    const Hold& hold = holds_.at(by_deadline_.begin()->second);
    context_.counters.overdue_segments += hold.items.size() - hold.confirmed;
    Cancel(hold.id);
  }
}

void Holds::CancelOutdated() {
  for (auto next = holds_.begin(); next != holds_.end();) {
    const Hold& hold = (next++)->second;
    if (hold.space().outdated) Cancel(hold.id);
  }
}

void Holds::ListIdle(WorkerId except, Time before, std::vector<IdleClaim>& claims) const {
  for (const auto& [id, hold] : holds_) {
    if (hold.worker == except || hold.last_active > before || hold.step == Step::kAbandoned ||
        short_of_ram_.contains(WaitingOf(hold)))
      continue;
    Bytes ram;
    for (const auto& [index, extents] : hold.refills) ram += TotalSize(extents);
    for (const Node* node : hold.chain) {
      for (const Segment* segment : node->slots) {
        if (segment != nullptr && !segment->on_ssd()) ram += TotalSize(segment->ram());
      }
    }
    claims.push_back({&hold.tenant(), hold.last_active, id, ram, hold.staged > Bytes(0)});
  }
}

// This runs after every call, a warm hit's too. So it stops at each tenant's first hold that still
// lacks RAM, and asks only one of those behind it, in turn, in case that one needs less.
void Holds::Retry() {
  for (auto next = short_of_ram_.begin(); next != short_of_ram_.end();) {
    const auto [tenant, id] = *next;
    Advance(holds_.at(id));
    next = short_of_ram_.upper_bound(
        {tenant, short_of_ram_.contains({tenant, id}) ? TransferId{UINT64_MAX} : id});
  }
  if (short_of_ram_.size() < 2) return;
  const auto next = short_of_ram_.upper_bound(asked_in_turn_);
  asked_in_turn_ = next == short_of_ram_.end() ? *short_of_ram_.begin() : *next;
  Advance(holds_.at(asked_in_turn_.second));
}

}  // namespace kvtier::daemon
