#include "daemon/cache/ssd/attachment.h"

namespace kvtier::daemon {
namespace {

constexpr size_t kSlice = 4096;

}  // namespace

void StoreAttachment::Detach(absl::Status why) {
  if (store_.health.attached()) tier_.flushes_.GiveUp(store_.id, why);
  store_.health.Detach(std::move(why));
  store_.space.StopChanges();
}

bool StoreAttachment::Forget() {
  const size_t end = std::min(next_to_forget_ + kSlice, inventory_.id_count());
  for (; next_to_forget_ < end; ++next_to_forget_) {
    Segment* segment = inventory_.Find(next_to_forget_);
    if (segment == nullptr || segment->store() != store_.id) continue;
    const bool in_ram = segment->in_ram();
    const Digest space = segment->node().space->record.digest;
    const std::string key(segment->node().key());
    // With nowhere to write the segment, a pin would keep it in RAM. Its row brings the pin back.
    if (!tier_.any_attached()) inventory_.SetPinned(*segment, false);
    segment->on_ssd() ? store_.space.Forget(*segment)
                      : tier_.Dequeue(*segment, Tally::kRefusedNoRoom);
    if (!in_ram)
      tier_.context_.departures.Note(space, key, MissReason::kUnavailable, tier_.context_.now);
    if (in_ram && !segment->node().space->outdated) tier_.Offer(*segment, Occasion::kUse);
  }
  if (next_to_forget_ < inventory_.id_count()) return true;
  next_to_forget_ = 0;
  store_.space.Reset();
  spaces_.Sweep();
  return false;
}

RecordFilters StoreAttachment::BeginRecovery(Bytes addresses, bool can_punch) {
  store_.space.BeginRecovery(addresses, can_punch);
  return {[this](const NamespaceRecord& record) { records_[record.row] = record; },
          [this](const SegmentRecord& record) { return Recover(record); },
          [this](std::string_view learned) { inventory_.policy().Relearn(learned); }};
}

void StoreAttachment::Outdate(GenerationOf generation_of) {
  absl::erase_if(records_, [&](const auto& entry) {
    return entry.second.generation != generation_of(entry.second);
  });
}

bool StoreAttachment::Recover(const SegmentRecord& record) {
  const auto found = records_.find(record.space);
  if (found == records_.end()) return false;
  const CacheConfig& config = tier_.context_.config;
  Namespace& space = spaces_.Recover(found->second);
  const Node* node = space.Find(record.key);
  // RAM or a lease may have kept the segment while the store was away. It takes the row over, since
  // writing it again would leave it unsafe for a while, though a flush may have promised otherwise.
  Segment* segment = node == nullptr ? nullptr : node->at(record.slot);
  const bool usable = segment != nullptr
                          ? segment->is<RamOnly, Nowhere>() && segment->size() == record.size
                          : record.slot < space.slot_count() && Padded(record.size) <= config.ram &&
                                inventory_.entries() < config.max_entries;
  // Another store took the segment while this one was away, and takes its pin now.
  if (record.pinned && segment != nullptr && segment->store() && !segment->pinned())
    tier_.SetPinned(*segment, true);
  Note note;
  if (!record.note.empty() && config.keeps_notes && record.slot == space.first_needed_slot()) {
    if (node != nullptr) note = space.NoteOf(*node);
    if (note == nullptr) note = std::make_shared<std::string>(record.note);
  }
  if (!usable || !store_.space.Recover(record, space, note, found->second)) return false;

  if (segment == nullptr) segment = &AddSegment(space, record);
  const bool in_ram = segment->in_ram();
  const SsdCopy copy{record.extents, record.checksum, record.row, store_.id, 0,
                     !in_ram,        note != nullptr};
  if (note != nullptr && space.NoteOf(segment->node()) == nullptr)
    inventory_.SetNote(segment->node(), note);
  if (note == nullptr && !record.note.empty()) store_.space.Update(SetNote{record.row});
  inventory_.Move(*segment, in_ram ? Residency(RamAndSsd{segment->ram(), copy}) : SsdOnly{copy});
  if (record.pinned && (config.keeps_recovered_pins ||
                        inventory_.pinned_bytes() + Padded(record.size) <= tier_.PinLimit()))
    inventory_.SetPinned(*segment, true);
  if (record.pinned != segment->pinned())
    store_.space.Update(SetPin{record.row, record.slot, segment->pinned()});
  return true;
}

Segment& StoreAttachment::AddSegment(Namespace& space, const SegmentRecord& record) {
  Node* node = space.Find(record.key);
  if (node == nullptr) node = &inventory_.AddNode(space, record.key);
  if (node->parent == nullptr && !record.parent.empty() && record.parent != record.key) {
    Node* parent = space.Find(record.parent);
    if (parent == nullptr) parent = &inventory_.AddNode(space, record.parent);
    if (node->dependants == 0 || &RootOf(*parent) != node) inventory_.Link(*node, *parent);
    node->link_unverified = node->parent != nullptr;
  }
  Segment& segment = inventory_.Create(*node, record.slot, record.size);
  // The wall clock may have been set back since the row was written.
  const UnixTime now = tier_.context_.unix_time();
  const Usage usage{std::clamp(record.usage.last_use, UnixTime(), now), record.usage.reuse};
  inventory_.NoteUse(segment, usage.last_use == UnixTime() ? now : usage.last_use);
  tier_.context_.tenants.NoteActive(space.tenant(), segment.last_use(), now);
  inventory_.policy().Recover(FactsOf(segment), record.parent, usage, now);
  return segment;
}

void StoreAttachment::EndRecovery() {
  records_ = {};
  spaces_.Sweep();
}

void StoreAttachment::Attach() {
  store_.health.Attach();
  store_.space.CompleteRows();
  for (size_t id = 0; id < inventory_.id_count(); ++id) {
    Segment* segment = inventory_.Find(id);
    if (segment != nullptr && segment->is<RamOnly>() && !segment->node().space->outdated)
      tier_.Offer(*segment, Occasion::kUse);
  }
}

}  // namespace kvtier::daemon
