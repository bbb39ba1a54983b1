#include "daemon/cache/ssd_attachment.h"

namespace kvtier::daemon {
namespace {

constexpr size_t kSlice = 4096;

}  // namespace

void SsdAttachment::Detach(absl::Status why) {
  tiers_.health.Detach(std::move(why));
  tiers_.ssd.StopChanges();
}

bool SsdAttachment::Forget() {
  Inventory& inventory = tiers_.inventory;
  const size_t end = std::min(next_to_forget_ + kSlice, inventory.id_count());
  for (; next_to_forget_ < end; ++next_to_forget_) {
    Segment& segment = inventory[static_cast<SegmentId>(next_to_forget_)];
    if (segment.node == nullptr || segment.ssd == SsdState::kAbsent) continue;
    // A pin would keep it in RAM for as long as the SSD is away. Its row brings the pin back.
    inventory.SetPinned(segment, false);
    if (segment.ssd == SsdState::kPresent) {
      tiers_.ssd.Forget(segment);
    } else {
      tiers_.writes.Dequeue(segment, Tally::kRefusedNoRoom);
      inventory.Settle(segment);
    }
  }
  if (next_to_forget_ < inventory.id_count()) return true;
  next_to_forget_ = 0;
  tiers_.ssd.Reset();
  spaces_.Sweep();
  return false;
}

RecordFilters SsdAttachment::BeginRecovery(Bytes addresses, bool can_punch) {
  tiers_.ssd.BeginRecovery(addresses, can_punch);
  return {[this](const NamespaceRecord& record) { records_[record.row] = record; },
          [this](const SegmentRecord& record) { return Recover(record); }};
}

void SsdAttachment::Outdate(absl::FunctionRef<uint64_t(std::string_view)> generation_of) {
  absl::erase_if(records_, [&](const auto& entry) {
    return entry.second.generation != generation_of(entry.second.model);
  });
}

bool SsdAttachment::Recover(const SegmentRecord& record) {
  const auto found = records_.find(record.space);
  if (found == records_.end()) return false;
  Namespace& space = spaces_.Recover(found->second);
  if (space.indexed_segments == 0) space.record.row = record.space;
  return space.record.row == record.space &&
         (tiers_.Recover(space, record) || Adopt(space, record));
}

// For the row of a segment that RAM or a lease has kept. Writing it again would leave it unsafe for
// a while, though a flush may have promised otherwise.
bool SsdAttachment::Adopt(Namespace& space, const SegmentRecord& record) {
  const Node* node = space.Find(record.key);
  Segment* segment = node == nullptr ? nullptr : node->at(record.slot);
  if (segment == nullptr || segment->ssd != SsdState::kAbsent ||
      segment->ram == RamState::kStaged || segment->size() != record.size ||
      !tiers_.ssd.Recover(record, space))
    return false;
  segment->ssd_extents = record.extents;
  segment->checksum = record.checksum;
  segment->row = record.row;
  segment->on_probation = false;
  tiers_.inventory.SetSsdState(*segment, SsdState::kPresent);
  if (record.pinned && !tiers_.SetPinned(*segment, true)) tiers_.ssd.NotePin(*segment);
  tiers_.inventory.Settle(*segment);
  return true;
}

void SsdAttachment::EndRecovery() {
  records_ = {};
  spaces_.Sweep();
}

void SsdAttachment::Attach() {
  tiers_.health.Attach();
  for (size_t id = 0; id < tiers_.inventory.id_count(); ++id) {
    Segment& segment = tiers_.inventory[static_cast<SegmentId>(id)];
    if (segment.node != nullptr && segment.ram == RamState::kPresent &&
        !segment.node->space->outdated)
      tiers_.writes.Offer(segment, Occasion::kUse);
  }
}

}  // namespace kvtier::daemon
