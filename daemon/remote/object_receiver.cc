#include "daemon/remote/object_receiver.h"

#include "base/errors.h"

namespace kvtier::daemon {
namespace {

absl::Status NotTaken() { return absl::AbortedError("the cache does not take the segment"); }

absl::Status StatusOfOutcome(const Transfer::Message& finished) {
  const Outcome outcome = std::get<PublishFinished>(std::get<Event>(finished)).outcomes.front();
  if (outcome == Outcome::kStored) return absl::OkStatus();
  if (outcome != Outcome::kDuplicate && outcome != Outcome::kBeingPublished) return NotTaken();
  return absl::AlreadyExistsError("the cache has the segment");
}

}  // namespace

ObjectReceiver::ObjectReceiver(const LocalCache::Opened& into, SegmentPlace place,
                               Listener listener)
    : into_(into),
      driver_(into.local.driver()),
      place_(place),
      id_(into.prompt.IdOf(place)),
      listener_(std::move(listener)),
      transfer_(driver_,
                {.worker = into.local.worker(), .interrupt = [this] { abandoned_ = true; }}) {}

ObjectReceiver::~ObjectReceiver() {
  if (!copy_) return;
  copy_->ticket = driver_.meter().Begin({});
  driver_.FinishOwnCopy(transfer_, *copy_, std::nullopt);
}

std::span<char> ObjectReceiver::Room() { return room_; }

absl::Status ObjectReceiver::Filled(size_t count) {
  if (part_ == Part::kExcess) return absl::DataLossError("an object is too long");
  if (abandoned_) return NotTaken();
  listener_.on_bytes(Bytes(count));
  room_ = room_.subspan(count);
  if (room_.empty() && part_ == Part::kHeader) KVTIER_RETURN_IF_ERROR(EndHeader());
  if (room_.empty() && part_ == Part::kNote) KVTIER_RETURN_IF_ERROR(ClaimRam());
  if (room_.empty()) NextExtent();
  return absl::OkStatus();
}

absl::Status ObjectReceiver::EndHeader() {
  KVTIER_ASSIGN_OR_RETURN(header_, id_.Decode({start_.data(), start_.size()}));
  KVTIER_RETURN_IF_ERROR(listener_.on_header(header_.size));
  note_.resize(header_.note_bytes);
  room_ = note_;
  part_ = Part::kNote;
  return absl::OkStatus();
}

absl::Status ObjectReceiver::ClaimRam() {
  if (!into_.StartPublish(transfer_, place_, header_.size, note_).ok()) return NotTaken();
  std::optional<Transfer::Message> message = transfer_.Next(Clock::now() + LocalCache::kPatience);
  if (!message) return NotTaken();
  if (std::holds_alternative<Event>(*message)) return StatusOfOutcome(*message);
  copy_ = std::get<Transfer::OwnCopy>(*std::move(message));
  // The wait for the network is metered as the store's, or a slow store would make RAM look slow.
  driver_.meter().End(copy_->ticket, {.abandoned = true}, Clock::now());
  unplaced_ = header_.size;
  part_ = Part::kSegment;
  return absl::OkStatus();
}

void ObjectReceiver::NextExtent() {
  if (unplaced_ == Bytes(0)) {
    part_ = Part::kExcess;
    room_ = start_;
    return;
  }
  const Extent& extent = copy_->order.items.front().extents[extents_begun_++];
  const Bytes size = std::min(extent.size, unplaced_);
  room_ = {reinterpret_cast<char*>(driver_.arena().at(extent.offset)), size.count()};
  unplaced_ -= size;
}

absl::Status ObjectReceiver::Finish() {
  if (part_ != Part::kExcess) return absl::DataLossError("an object is truncated");
  const Time start = Clock::now();
  if (id_.Checksum(note_, header_.size, driver_.arena().at(Bytes(0)),
                   copy_->order.items.front().extents) != header_.checksum)
    return absl::DataLossError("an object's checksum is wrong");
  copy_->ticket = driver_.meter().Begin(
      {{.to = Tier::kRam, .cause = Cause::kPromotion, .bytes = header_.size, .since = start}});
  driver_.FinishOwnCopy(transfer_, *std::exchange(copy_, std::nullopt), Clock::now() - start,
                        Phase::kVerify);
  while (true) {
    const Transfer::Message message = *transfer_.Next(Time::max());
    if (!std::holds_alternative<PublishStaged>(std::get<Event>(message)))
      return StatusOfOutcome(message);
    driver_.Run([this](Cache& cache) { cache.Confirm(transfer_.id()); });
  }
}

}  // namespace kvtier::daemon
