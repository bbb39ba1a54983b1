#include "bench/direct_reads.h"

#include <fcntl.h>
#include <liburing.h>

#include "base/errors.h"
#include "base/posix.h"
#include "storage/ssd/io_scheduler.h"

namespace kvtier::bench {

absl::Status ReadDirectly(const std::string& path, std::span<std::byte> out) {
  const UniqueFd file(open(path.c_str(), O_RDONLY | O_DIRECT | O_CLOEXEC));
  if (!file.valid())
    return SystemError(errno, "cannot open {} with O_DIRECT; choose a --dir on a disk", path);
  io_uring ring{};
  if (const int error = io_uring_queue_init(kReadDepth, &ring, 0); error < 0)
    return SystemError(-error, "the baseline needs io_uring");
  size_t requested = 0;
  size_t received = 0;
  for (size_t in_flight = 0; requested < out.size() || in_flight > 0;) {
    for (; requested < out.size() && in_flight < kReadDepth; ++in_flight) {
      const size_t size = std::min(kMaxIoSize.count(), out.size() - requested);
      io_uring_prep_read(io_uring_get_sqe(&ring), file.get(), out.data() + requested, size,
                         requested);
      requested += size;
    }
    io_uring_submit_and_wait(&ring, 1);
    for (io_uring_cqe* done = nullptr; io_uring_peek_cqe(&ring, &done) == 0; --in_flight) {
      received += std::max(done->res, 0);
      io_uring_cqe_seen(&ring, done);
    }
  }
  io_uring_queue_exit(&ring);
  return received == out.size() ? absl::OkStatus()
                                : Error(Code::kDataLoss, "read only {} of {} bytes from {}",
                                        received, out.size(), path);
}

}  // namespace kvtier::bench
