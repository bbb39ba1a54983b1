#include <fcntl.h>
#include <liburing.h>
#include <unistd.h>

#include <thread>

#include "base/errors.h"
#include "base/posix.h"
#include "bench/speed/speed.h"

namespace kvtier::bench {

absl::Status TransferDirectly(const std::string& path, std::span<std::byte> memory, bool write,
                              Duration spread_over) {
  constexpr size_t kCallSize = MiB(1).count();
  constexpr size_t kDepth = 32;
  const UniqueFd file(
      open(path.c_str(), (write ? O_WRONLY | O_CREAT : O_RDONLY) | O_DIRECT | O_CLOEXEC, 0600));
  if (!file.valid())
    return SystemError(errno, "cannot open {} with O_DIRECT; choose a --dir on a disk", path);
  io_uring ring{};
  if (const int error = io_uring_queue_init(kDepth, &ring, 0); error < 0)
    return SystemError(-error, "the baseline needs io_uring");
  size_t requested = 0;
  size_t moved = 0;
  const Time start = Clock::now();
  const auto next_is_due = [&] {
    return start + FromSeconds(Seconds(spread_over) * static_cast<double>(requested) /
                               static_cast<double>(memory.size()));
  };
  for (size_t in_flight = 0; requested < memory.size() || in_flight > 0;) {
    if (in_flight == 0) std::this_thread::sleep_until(next_is_due());
    for (; requested < memory.size() && in_flight < kDepth && Clock::now() >= next_is_due();
         ++in_flight) {
      const size_t size = std::min(kCallSize, memory.size() - requested);
      io_uring_prep_rw(write ? IORING_OP_WRITE : IORING_OP_READ, io_uring_get_sqe(&ring),
                       file.get(), memory.data() + requested, size, requested);
      requested += size;
    }
    io_uring_submit_and_wait(&ring, 1);
    for (io_uring_cqe* done = nullptr; io_uring_peek_cqe(&ring, &done) == 0; --in_flight) {
      moved += std::max(done->res, 0);
      io_uring_cqe_seen(&ring, done);
    }
  }
  io_uring_queue_exit(&ring);
  if (moved != memory.size()) {
    return Error(Code::kDataLoss, "{} only {} of {} bytes of {}", write ? "wrote" : "read", moved,
                 memory.size(), path);
  }
  return !write || fdatasync(file.get()) == 0 ? absl::OkStatus()
                                              : SystemError(errno, "cannot sync {}", path);
}

}  // namespace kvtier::bench
