#include "client/staged_transfer.h"

#include <algorithm>

#include "base/errors.h"
#include "client/segment_bytes.h"

namespace kvtier::client {

StagedTransfer::StagedTransfer(Session& session, DeviceStaging& staging,
                               const std::vector<Placement>& placements, const StreamOrder& order,
                               Time deadline, Canceller& canceller)
    : session_(session),
      staging_(staging),
      placements_(placements),
      order_(order),
      deadline_(deadline),
      canceller_(canceller),
      by_position_(ByPosition(std::span(placements))),
      unbatched_(by_position_) {
  for (const Placement& placement : placements_) ++placement.region->staged_placements;
}

StagedTransfer::~StagedTransfer() {
  if (!batches_.empty()) canceller_.Cancel();
  AwaitOwnCopies(Time::max());
  for (const Placement& placement : placements_) --placement.region->staged_placements;
  for (Batch& batch : batches_) {
    if (batch.publish.valid()) batch.publish.wait();
    if (batch.load.valid()) batch.open_transfer = batch.load.get().open_transfer;
    // If this fails the client is closing, and nothing will use the area again.
    if (batch.open_transfer != 0) session_.CancelTransfer(batch.open_transfer);
  }
}

bool StagedTransfer::AwaitOwnCopies(Time deadline) const {
  return std::ranges::none_of(batches_, [&](const Batch& batch) {
    const auto end = gpu::Event::After(staging_.device(), batch.area->stream.handle);
    // Any other error says that the context is lost, and with it the copies.
    return batch.was_copied && end.ok() &&
           absl::IsDeadlineExceeded(AwaitEvent(*end, deadline, Canceller()));
  });
}

absl::Status StagedTransfer::Measure() {
  for (const Placement& placement : placements_) {
    const absl::StatusOr<Bytes> size = placement.region->geometry.Measure(placement.footprint);
    if (!size.ok()) return Within(fmt::format("placements[{}]", sizes_.size()), size.status());
    sizes_.push_back(*size);
  }
  return absl::OkStatus();
}

absl::StatusOr<StagedTransfer::Batch*> StagedTransfer::AddBatch(DeviceStaging::Use use) {
  if (unbatched_.empty()) return nullptr;
  Batch batch;
  Bytes total;
  for (const size_t index : unbatched_) {
    if (!batch.in_area.empty() && total + sizes_[index] > kStagingBatch) break;
    batch.in_area.push_back({placements_[index].position, placements_[index].group, nullptr,
                             Footprint{.ranges = {{0, total, sizes_[index]}}}});
    total += Padded(sizes_[index]);  // The kernel is fast only where both ends align.
  }
  KVTIER_ASSIGN_OR_RETURN(batch.area,
                          staging_.Take(use, total, batches_.empty(), deadline_, canceller_));
  if (!batch.area) return nullptr;
  for (Placement& placement : batch.in_area) placement.region = batch.area->region;
  batch.indices = unbatched_.first(batch.in_area.size());
  unbatched_ = unbatched_.subspan(batch.indices.size());
  return &batches_.emplace_back(std::move(batch));
}

absl::Status StagedTransfer::Copy(Batch& batch, bool to_blocks, uint32_t end) {
  std::vector<gpu::Piece> pieces;
  for (size_t i = 0; i < batch.indices.size() && batch.in_area[i].position < end; ++i) {
    const Placement& placement = placements_[batch.indices[i]];
    if (placement.region->unregistered) return Invalid("the region has been unregistered");
    const Range& slot = batch.in_area[i].footprint.ranges.front();
    placement.region->geometry.ForEachCopy(
        placement.footprint, {{slot.offset, slot.size}}, {Bytes(0), slot.size},
        [&](const Range& range, Bytes offset) {
          const gpu::Address in_blocks =
              placement.region->device_buffers[range.buffer].address + range.offset.count();
          const gpu::Address in_area = batch.area->memory.address + offset.count();
          pieces.push_back(to_blocks ? gpu::Piece{in_blocks, in_area, range.size.count()}
                                     : gpu::Piece{in_area, in_blocks, range.size.count()});
        });
  }
  KVTIER_RETURN_IF_ERROR(order_.Await(deadline_, canceller_));
  batch.was_copied = true;
  KVTIER_ASSIGN_OR_RETURN(batch.copied, staging_.Copy(*batch.area, pieces));
  return absl::OkStatus();
}

absl::StatusOr<LoadResult> StagedTransfer::Load(const v1::LoadRequest& request,
                                                const std::function<void(uint32_t)>& progress) {
  KVTIER_RETURN_IF_ERROR(Measure());
  LoadResult all;
  // The first `scattering` batches have arrived, and are being copied into the blocks.
  for (size_t scattering = 0;;) {
    const bool goes_on = all.shortfall == Shortfall::kNone;
    KVTIER_ASSIGN_OR_RETURN(Batch * added, goes_on ? AddBatch(DeviceStaging::Use::kLoad) : nullptr);
    if (added != nullptr) {
      v1::LoadRequest part = request;
      Describe(added->in_area, *part.mutable_placements());
      added->load = std::async(std::launch::async, [this, part = std::move(part)]() mutable {
        return ExchangeLoad(session_, std::move(part), deadline_, canceller_);
      });
      continue;
    }
    const bool more_will_arrive = goes_on && scattering < batches_.size();
    if (scattering == 0 && !more_will_arrive) return all;
    if (scattering > 1 || !more_will_arrive ||
        (scattering == 1 && batches_.front().copied->IsDone().value_or(true))) {
      KVTIER_RETURN_IF_ERROR(AwaitEvent(*batches_.front().copied, deadline_, canceller_));
      batches_.pop_front();
      --scattering;
      if (goes_on && !batches_.empty()) progress(batches_.front().in_area.front().position);
      continue;
    }
    Batch& batch = batches_[scattering];
    const LoadEnd end = batch.load.get();
    batch.open_transfer = end.open_transfer;
    KVTIER_RETURN_IF_ERROR(end.result.status());
    all.timings.Add(end.result->timings);
    all.valid_length = end.result->valid_length;
    all.shortfall = end.result->shortfall;
    KVTIER_RETURN_IF_ERROR(Copy(batch, /*to_blocks=*/true, all.valid_length));
    ++scattering;
  }
}

absl::StatusOr<PublishResult> StagedTransfer::Publish(const v1::PublishBegin& begin) {
  KVTIER_RETURN_IF_ERROR(Measure());
  // Before any area is taken, so that a stream that is far behind keeps none from other publishes.
  KVTIER_RETURN_IF_ERROR(order_.Await(deadline_, canceller_));
  PublishResult all{std::vector(placements_.size(), Outcome::kAbandoned)};
  // Two calls at a time keep the daemon copying. In a small RAM tier, the second could take the
  // room of the first, and leave a gap. No segment may be larger than that tier.
  const Bytes batch_size = std::max(kStagingBatch, std::ranges::max(sizes_));
  const size_t most_calls = batch_size * 8 <= Bytes(session_.limits().max_segment_bytes()) ? 2 : 1;
  // The first `sent` batches have been gathered, and are with the daemon.
  for (size_t sent = 0;;) {
    KVTIER_ASSIGN_OR_RETURN(Batch * added, AddBatch(DeviceStaging::Use::kPublish));
    if (added != nullptr) {
      KVTIER_RETURN_IF_ERROR(Copy(*added, /*to_blocks=*/false));
      continue;
    }
    if (batches_.empty()) return all;
    if (sent < std::min(batches_.size(), most_calls)) {
      Batch& batch = batches_[sent++];
      KVTIER_RETURN_IF_ERROR(AwaitEvent(*batch.copied, deadline_, canceller_));
      v1::PublishBegin part = begin;
      Describe(batch.in_area, *part.mutable_placements());
      batch.publish = std::async(std::launch::async, [this, part = std::move(part)]() mutable {
        return ExchangePublish(session_, std::move(part), deadline_, canceller_);
      });
      continue;
    }
    KVTIER_ASSIGN_OR_RETURN(const PublishResult part, batches_.front().publish.get());
    if (const std::optional<Outcome> gap = Merge(part, batches_.front().indices, all)) {
      for (const size_t index : std::exchange(unbatched_, {})) all.outcomes[index] = *gap;
    }
    batches_.pop_front();
    --sent;
  }
}

}  // namespace kvtier::client
