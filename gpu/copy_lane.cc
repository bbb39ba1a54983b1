#include "gpu/copy_lane.h"

#include <algorithm>

#include "base/errors.h"

namespace kvtier::gpu {

void CopyList::WithinDevice(Address to, Address from, Bytes size) {
  pieces_.push_back({to, from, size.count()});
}

void CopyList::AddWithArena(Address on_device, Bytes offset, Bytes size, bool to_device) {
  for (const Bytes end = offset + size; offset < end;) {
    const uint64_t length =
        std::min(end - offset, PinnedArena::kChunkSize - offset % PinnedArena::kChunkSize).count();
    const PinnedArena::Place place = arena_.At(offset);
    pieces_.push_back(to_device ? Piece{on_device, place.address, length}
                                : Piece{place.address, on_device, length});
    all_pinned_ = all_pinned_ && place.is_pinned;
    on_device += length;
    offset += Bytes(length);
  }
}

void CopyLane::Submit(CopyJob job) {
  const auto running = std::make_shared<Running>(Running{std::move(job)});
  submitter_.Post([this, running] { Run(running); }, ThreadPool::Priority::kRestore,
                  running->job.charge);
}

void CopyLane::Run(const std::shared_ptr<Running>& running) {
  const CopyJob& job = running->job;
  {
    const Lock lock(mutex_);
    while (jobs_on_stream_ == kMostJobsOnStream) job_finished_.Wait(mutex_);
    ++jobs_on_stream_;
  }
  running->submitted = Clock::now();
  absl::Status status;
  for (uint32_t stage = 0; stage < job.stages; ++stage) {
    absl::StatusOr<Event> end = job.abandoned != nullptr && *job.abandoned
                                    ? absl::CancelledError()
                                    : Enqueue(*running, stage);
    status = end.status();
    if (!end.ok()) break;
    if (job.queued) job.queued(stage + 1);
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
  KVTIER_RETURN_IF_ERROR(kernel_ != nullptr && list.all_pinned_
                             ? kernel_->Launch(list.pieces_, stream_.handle, running.in_use)
                             : CopyByDma(list.pieces_, stream_.handle, /*batch=*/list.all_pinned_));
  return Event::After(device_, stream_.handle);
}

void CopyLane::Finish(Running& running, absl::Status status) {
  if (!running.failure.ok()) status = running.failure;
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
  job.done(status, busy);
}

}  // namespace kvtier::gpu
