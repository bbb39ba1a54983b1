#include "base/posix.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <ctime>
#include <limits>

#include "base/errors.h"
#include "base/size_text.h"

namespace kvtier {

UniqueFd::~UniqueFd() {
  if (valid()) close(fd_);
}

absl::StatusOr<Mapping> Mapping::Create(int fd, Bytes size, Access access, bool populate) {
  const int protection = access == Access::kRead ? PROT_READ : PROT_READ | PROT_WRITE;
  // A huge page can be mapped as one only at an aligned address, so reserve enough to choose one.
  const size_t length = RoundUp(size, Bytes(getpagesize())).count();
  const size_t slack = kHugePageSize.count();
  void* reserved =
      mmap(nullptr, length + slack, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (reserved == MAP_FAILED) return SystemError(errno, "cannot map {}", FormatSize(size));
  const size_t before = -reinterpret_cast<uintptr_t>(reserved) % slack;
  std::byte* address = static_cast<std::byte*>(reserved) + before;
  if (mmap(address, length, protection, MAP_SHARED | MAP_FIXED | (populate ? MAP_POPULATE : 0), fd,
           0) == MAP_FAILED) {
    const int error = errno;
    munmap(reserved, length + slack);
    return SystemError(error, "cannot map {}", FormatSize(size));
  }
  if (before > 0) munmap(reserved, before);
  munmap(address + length, slack - before);
  madvise(address, size.count(), MADV_DONTDUMP);
  Mapping mapping;
  mapping.bytes_ = {address, size.count()};
  return mapping;
}

Mapping::~Mapping() {
  if (!bytes_.empty()) munmap(bytes_.data(), bytes_.size());
}

absl::StatusOr<UniqueFd> CreateMemfd(const char* name, Bytes size) {
  UniqueFd fd(memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING));
  if (!fd.valid() || ftruncate(fd.get(), static_cast<off_t>(size.count())) != 0) {
    return SystemError(errno, "cannot create {} of shared memory", FormatSize(size));
  }
  return fd;
}

absl::Status CheckShareable(int fd) {
  const int seals = fcntl(fd, F_GET_SEALS);
  if (seals < 0)
    return Invalid(
        "the descriptor is not a memfd; create it with memfd_create and MFD_ALLOW_SEALING");
  // Touching a page beyond the end of a file that has shrunk would kill the daemon.
  if ((seals & F_SEAL_SHRINK) == 0)
    return Invalid("the memfd is not sealed against shrinking; add F_SEAL_SHRINK");
  if ((seals & (F_SEAL_WRITE | F_SEAL_FUTURE_WRITE)) != 0)
    return Invalid("the memfd is sealed against writing, so nothing could be loaded into it");
  KVTIER_ASSIGN_OR_RETURN(const Bytes size, FileSize(fd));
  return size == Bytes(0) ? Invalid("the memfd is empty; give it a size first") : absl::OkStatus();
}

absl::StatusOr<Bytes> FileSize(int fd) {
  struct stat info {};
  if (fstat(fd, &info) != 0) return SystemError(errno, "cannot read a file's size");
  return Bytes(info.st_size);
}

bool WaitReadable(int fd, Time deadline) {
  pollfd watched{.fd = fd, .events = POLLIN};
  do {
    const int64_t left =
        std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now()).count();
    const int timeout =
        static_cast<int>(std::clamp<int64_t>(left, 0, std::numeric_limits<int>::max()));
    if (poll(&watched, 1, timeout) > 0) return true;
  } while (Clock::now() < deadline);
  return false;
}

ThreadUsage ThreadUsage::Now() {
  rusage usage{};
  getrusage(RUSAGE_THREAD, &usage);
  const Duration cpu = std::chrono::seconds(usage.ru_utime.tv_sec + usage.ru_stime.tv_sec) +
                       std::chrono::microseconds(usage.ru_utime.tv_usec + usage.ru_stime.tv_usec);
  return {cpu, Bytes(usage.ru_inblock) * S_BLKSIZE, Bytes(usage.ru_oublock) * S_BLKSIZE};
}

Duration ProcessCpuTime() {
  return std::chrono::duration<std::clock_t, std::ratio<1, CLOCKS_PER_SEC>>(std::clock());
}

std::string RandomBytes(size_t count) {
  std::string bytes(count, '\0');
  KVTIER_INVARIANT(getentropy(bytes.data(), count) == 0);
  return bytes;
}

uint64_t RandomId() {
  uint64_t id = 0;
  while (id == 0) KVTIER_INVARIANT(getentropy(&id, sizeof id) == 0);
  return id;
}

}  // namespace kvtier
