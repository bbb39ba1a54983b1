#include "storage/ssd/io_backend.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/errors.h"
#include "base/thread_pool.h"

namespace kvtier {
namespace {

class PlainBackend final : public IoBackend {
 public:
  void Start(IoCall call) override {
    const auto priority =
        call.op == IoOp::kRead ? ThreadPool::Priority::kRestore : ThreadPool::Priority::kBackground;
    threads_.Post(
        [call = std::move(call)]() mutable {
          const auto transfer = call.op == IoOp::kRead ? preadv : pwritev;
          const ssize_t result =
              transfer(call.fd, call.memory.data(), static_cast<int>(call.memory.size()),
                       static_cast<off_t>(call.offset.count()));
          call.done(result < 0 ? -errno : result);
        },
        priority);
  }

 private:
  ThreadPool threads_{"kvtier-io", kIoDepth / 2};
};

}  // namespace

absl::Status IoBackend::Allocate(int fd, Extent range) {
  const auto start = static_cast<off_t>(range.offset.count());
  const auto size = static_cast<off_t>(range.size.count());
  // Not posix_fallocate: where the file system has no fallocate, it writes, which O_DIRECT refuses.
  if (fallocate(fd, 0, start, size) == 0 ||
      (errno == EOPNOTSUPP && ftruncate(fd, start + size) == 0)) {
    return absl::OkStatus();
  }
  return SystemError(errno, "cannot grow the data file");
}

absl::Status IoBackend::Truncate(int fd, Bytes size) {
  if (ftruncate(fd, static_cast<off_t>(size.count())) == 0) return absl::OkStatus();
  return SystemError(errno, "cannot change the data file's length");
}

absl::Status IoBackend::Punch(int fd, Extent range) {
  if (fallocate(fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE,
                static_cast<off_t>(range.offset.count()),
                static_cast<off_t>(range.size.count())) == 0)
    return absl::OkStatus();
  return SystemError(errno, "cannot punch a hole in the data file");
}

absl::Status IoBackend::Sync(int fd) {
  return fdatasync(fd) == 0 ? absl::OkStatus() : SystemError(errno, "cannot sync the data file");
}

// A hole beyond the file's end changes nothing.
bool IoBackend::CanPunch(int fd) {
  return fallocate(fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, lseek(fd, 0, SEEK_END), 1) ==
             0 ||
         (errno != EOPNOTSUPP && errno != ENOSYS && errno != EPERM && errno != EINVAL);
}

std::optional<Bytes> IoBackend::DirectAlignment(int fd) {
  struct statx info {};
  if (statx(fd, "", AT_EMPTY_PATH, STATX_DIOALIGN, &info) != 0 ||
      (info.stx_mask & STATX_DIOALIGN) == 0)
    return std::nullopt;
  return Bytes(std::max(info.stx_dio_offset_align, info.stx_dio_mem_align));
}

std::unique_ptr<IoBackend> MakePlainBackend() { return std::make_unique<PlainBackend>(); }

}  // namespace kvtier
