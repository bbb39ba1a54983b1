#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "base/thread_pool.h"
#include "gpu/copy_engines.h"
#include "gpu/pinned_arena.h"

namespace kvtier::gpu {

// Collects the copies of one stage of a CopyJob. Offsets are into the RAM tier's arena.
class CopyList {
 public:
  explicit CopyList(PinnedArena& arena) : arena_(arena) {}

  void FromArena(Address to, Bytes offset, Bytes size) {
    AddWithArena(to, offset, size, /*to_device=*/true);
  }
  void ToArena(Bytes offset, Address from, Bytes size) {
    AddWithArena(from, offset, size, /*to_device=*/false);
  }
  void WithinDevice(Address to, Address from, Bytes size);

 private:
  friend class CopyLane;

  void AddWithArena(Address on_device, Bytes offset, Bytes size, bool to_device);

  PinnedArena& arena_;
  std::vector<Piece> pieces_;
  bool all_pinned_ = true;
};

// A transfer in stages, so that a caller can use the first layers while later ones are copied.
struct CopyJob {
  size_t stages = 1;
  std::function<void(size_t stage, CopyList& list)> plan;  // Lists one stage's copies.
  // Optional. Called with the number of stages that are on the stream, or complete, so far.
  std::function<void(uint32_t count)> queued;
  std::function<void(uint32_t count)> completed;
  // Called once the device has stopped working on the job, also after an error. `busy` excludes the
  // time that the job waited behind earlier jobs.
  absl::AnyInvocable<void(const absl::Status& status, Duration busy)> done;
  // Once this is set, the stages that are not on the stream yet are skipped, and the job ends as
  // cancelled.
  const std::atomic<bool>* abandoned = nullptr;
  Charge charge;
};

// Runs copy jobs on one CUDA stream: each tenant's in order, and the tenants' in turns. One thread
// plans and submits jobs while another waits for them to complete, so the stream has its next job
// before the current one ends.
//
// Thread-safe. The destructor waits for the submitted jobs.
class CopyLane {
 public:
  // If `kernel` is null, the lane copies by DMA.
  CopyLane(const Device& device, Stream stream, PinnedArena& arena, CopyKernel* kernel)
      : device_(device), stream_(std::move(stream)), arena_(arena), kernel_(kernel) {}

  void Submit(CopyJob job);

 private:
  struct Running {
    CopyJob job;
    Time submitted;
    std::vector<Owner> in_use;
    absl::Status failure;  // From waiting for a stage. Only `waiter_` touches it.
  };

  void Run(const std::shared_ptr<Running>& running);
  absl::StatusOr<Event> Enqueue(Running& running, size_t stage);
  void Finish(Running& running, absl::Status status);

  const Device& device_;
  const Stream stream_;
  PinnedArena& arena_;
  CopyKernel* const kernel_;
  Time last_finish_;
  // Kept small, because copies that are on the stream can no longer be cancelled.
  static constexpr size_t kMostJobsOnStream = 3;
  Mutex mutex_;
  Condition job_finished_;
  size_t jobs_on_stream_ ABSL_GUARDED_BY(mutex_) = 0;
  ThreadPool waiter_{"kvtier-gpu-wait", 1};
  ThreadPool submitter_{"kvtier-gpu", 1};
};

}  // namespace kvtier::gpu
