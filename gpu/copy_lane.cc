#include "gpu/copy_lane.h"

#include <algorithm>

#include "base/errors.h"

namespace kvtier::gpu {

void CopyList::WithinDevice(Address to, Address from, Bytes size) {
  for_kernel_.push_back(for_dma_.emplace_back(Piece{to, from, size.count()}));
  size_ += size;
}

void CopyList::AddWithArena(Address on_device, Bytes offset, Bytes size, bool to_device) {
  size_ += size;
  for (const Bytes end = offset + size; offset < end;) {
    const uint64_t length =
        std::min(end - offset, PinnedArena::kChunkSize - offset % PinnedArena::kChunkSize).count();
    const auto piece = [&](Address in_arena) {
      return to_device ? Piece{on_device, in_arena, length} : Piece{in_arena, on_device, length};
    };
    const PinnedArena::Place place = arena_.At(offset);
    for_dma_.push_back(piece(place.host));
    for_kernel_.push_back(piece(place.mapped));
    all_pinned_ = all_pinned_ && place.mapped != 0;
    on_device += length;
    offset += Bytes(length);
  }
}

void CopyLane::Submit(CopyJob job) {
  submitter_.Post(
      [this, running = std::make_shared<Running>(Running{std::move(job)})] { Run(running); });
}

void CopyLane::Run(const std::shared_ptr<Running>& running) {
  const CopyJob& job = running->job;
  {
    const Lock lock(mutex_);
    while (jobs_on_stream_ == kMostJobsOnStream) job_finished_.Wait(mutex_);
    ++jobs_on_stream_;
  }
  running->submitted = Clock::now();
  absl::Status status =
      job.abandoned != nullptr && *job.abandoned ? absl::CancelledError() : absl::OkStatus();
  for (uint32_t stage = 0; status.ok() && stage < std::max<size_t>(job.signals.size(), 1);
       ++stage) {
    absl::StatusOr<Event> end = Enqueue(*running, stage);
    status = end.status();
    if (!end.ok()) break;
    if (job.recorded) job.recorded(stage + 1);
    waiter_.Post([running, stage, end = *std::move(end)] {
      running->failure.Update(end.Wait());
      if (running->failure.ok() && running->job.completed) running->job.completed(stage + 1);
    });
  }
  waiter_.Post([this, running, status] { Finish(*running, status); });
}

absl::StatusOr<Event> CopyLane::Enqueue(Running& running, size_t stage) {
  KVTIER_USE_DEVICE(device_);
  CopyList list(arena_);
  running.job.plan(stage, list);
  const bool by_kernel = engines_.kernel != nullptr && list.all_pinned_ && !list.for_dma_.empty() &&
                         list.size_ / list.for_dma_.size() <= engines_.largest_piece_for_kernel;
  KVTIER_RETURN_IF_ERROR(
      by_kernel ? engines_.kernel->Launch(list.for_kernel_, stream_.handle, running.in_use)
                : CopyByDma(list.for_dma_, stream_.handle, /*batch=*/list.all_pinned_));
  if (!running.job.signals.empty())
    KVTIER_RETURN_IF_ERROR(running.job.signals[stage].Record(stream_.handle));
  KVTIER_ASSIGN_OR_RETURN(Event end, Event::Create(device_));
  KVTIER_RETURN_IF_ERROR(end.Record(stream_.handle));
  return end;
}

void CopyLane::Finish(Running& running, absl::Status status) {
  status.Update(running.failure);
  if (!status.ok() && !absl::IsCancelled(status)) {
    // Some of the job's copies may be on the stream with no event behind them.
    const Device::Scope scope(device_);
    cuda::api().StreamSynchronize(stream_.handle);
  }
  running.in_use.clear();
  {
    const Lock lock(mutex_);
    --jobs_on_stream_;
    job_finished_.NotifyOne();
  }
  const Time now = Clock::now();
  const Duration busy = now - std::max(running.submitted, std::exchange(last_finish_, now));
  // Nothing of the worker's may be held beyond this call.
  CopyJob job = std::move(running.job);
  job.signals.clear();
  job.done(status, busy);
}

}  // namespace kvtier::gpu
