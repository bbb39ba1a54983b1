// One thread owns the ring. The kernel ties a request to the thread that submitted it, and cancels
// it when that thread exits, so callers hand their requests over instead of submitting them.
//
// The arena is not registered as a fixed buffer: that would count against the user's lock limit.
#include <liburing.h>
#include <poll.h>
#include <sched.h>
#include <sys/eventfd.h>

#include <thread>
#include <vector>

#include "base/errors.h"
#include "base/mutex.h"
#include "base/posix.h"
#include "base/thread_pool.h"
#include "storage/ssd/io_backend.h"

namespace kvtier {
namespace {

class UringBackend final : public IoBackend {
 public:
  absl::Status Open() {
    if (!wake_.valid()) return SystemError(errno, "cannot create an eventfd");
    if (const int error = io_uring_queue_init(kIoDepth + 1, &ring_, 0); error < 0) {
      return SystemError(-error, "io_uring is refused");
    }
    thread_ = std::thread([this] { Run(); });
    return absl::OkStatus();
  }

  ~UringBackend() override {
    if (!thread_.joinable()) return;
    {
      const Lock lock(mutex_);
      stopping_ = true;
    }
    eventfd_write(wake_.get(), 1);
    thread_.join();
    io_uring_queue_exit(&ring_);
  }

  void Start(IoCall call) override {
    if (call.must_block) return blocking_->Start(std::move(call));
    auto owned = std::make_unique<IoCall>(std::move(call));
    if (std::this_thread::get_id() == thread_.get_id()) return Prepare(std::move(owned));
    const Lock lock(mutex_);
    if (handed_over_.empty()) eventfd_write(wake_.get(), 1);
    handed_over_.push_back(std::move(owned));
  }

  void AfterStarts(absl::AnyInvocable<void()> task) override {
    if (std::this_thread::get_id() != thread_.get_id()) return task();
    after_starts_.push_back(std::move(task));
  }

 private:
  void Run() {
    NameThisThread("kvtier-io");
    WatchWakeUps();
    ConfineKernelWorkers();
    while (PrepareCalls()) {
      const int result = io_uring_submit_and_wait(&ring_, 1);
      KVTIER_INVARIANT(result >= 0 || result == -EINTR || result == -EAGAIN || result == -EBUSY);
      Reap();
      // The queue is refilled in one go, so that the kernel merges neighbours, and before any
      // completion is passed on, which wakes threads that may take this one's core.
      io_uring_submit(&ring_);
      for (auto& task : std::exchange(after_starts_, {})) task();
    }
  }

  // Older kernels' threads for calls that must wait would otherwise ignore `taskset` and systemd's
  // CPUAffinity, and run on the engine's cores. Their pool exists once this thread has submitted.
  void ConfineKernelWorkers() {
    io_uring_submit(&ring_);
    if (cpu_set_t cpus; sched_getaffinity(0, sizeof cpus, &cpus) == 0)
      io_uring_register_iowq_aff(&ring_, sizeof cpus, &cpus);
  }

  void WatchWakeUps() {
    io_uring_sqe* entry = io_uring_get_sqe(&ring_);
    io_uring_prep_poll_add(entry, wake_.get(), POLLIN);
    io_uring_sqe_set_data(entry, nullptr);
  }

  void Prepare(std::unique_ptr<IoCall> call) {
    io_uring_sqe* entry = io_uring_get_sqe(&ring_);
    KVTIER_INVARIANT(entry != nullptr);
    const auto prepare = call->op == IoOp::kRead ? io_uring_prep_readv : io_uring_prep_writev;
    prepare(entry, call->fd, call->memory.data(), call->memory.size(), call->offset.count());
    io_uring_sqe_set_data(entry, call.release());
    ++in_flight_;
  }

  // Returns false when it is time to stop.
  bool PrepareCalls() {
    const Lock lock(mutex_);
    for (std::unique_ptr<IoCall>& call : handed_over_) Prepare(std::move(call));
    handed_over_.clear();
    return !stopping_ || in_flight_ > 0;
  }

  void Reap() {
    io_uring_cqe* completion = nullptr;
    while (io_uring_peek_cqe(&ring_, &completion) == 0) {
      const std::unique_ptr<IoCall> call(static_cast<IoCall*>(io_uring_cqe_get_data(completion)));
      const int result = completion->res;
      io_uring_cqe_seen(&ring_, completion);
      if (call) {
        --in_flight_;
        call->done(result);
      } else {
        eventfd_t wake_ups = 0;
        eventfd_read(wake_.get(), &wake_ups);
        WatchWakeUps();
      }
    }
  }

  const UniqueFd wake_{eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)};
  Mutex mutex_;
  std::vector<std::unique_ptr<IoCall>> handed_over_ ABSL_GUARDED_BY(mutex_);
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  io_uring ring_{};
  size_t in_flight_ = 0;
  std::vector<absl::AnyInvocable<void()>> after_starts_;
  std::thread thread_;
  // Some kernels answer a large direct transfer with EAGAIN however often it is submitted.
  const std::unique_ptr<IoBackend> blocking_ = MakePlainBackend();
};

}  // namespace

absl::StatusOr<std::unique_ptr<IoBackend>> MakeUringBackend() {
  auto backend = std::make_unique<UringBackend>();
  KVTIER_RETURN_IF_ERROR(backend->Open());
  return backend;
}

}  // namespace kvtier
