#include "storage/arena.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>

#include "base/errors.h"
#include "base/thread_pool.h"

namespace kvtier {
namespace {

// MADV_COLLAPSE of Linux 6.1, which Debian 12's C library does not name yet.
constexpr int kCollapse = 25;
constexpr int kLowestPriority = 19;

}  // namespace

absl::StatusOr<std::unique_ptr<Arena>> Arena::Create(Bytes size) {
  KVTIER_ASSIGN_OR_RETURN(UniqueFd fd, CreateMemfd("kvtier-arena", size));
  KVTIER_ASSIGN_OR_RETURN(Mapping mapping,
                          Mapping::Create(fd.get(), size, Mapping::Access::kReadWrite));
  if (fcntl(fd.get(), F_ADD_SEALS,
            F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_FUTURE_WRITE | F_SEAL_SEAL) != 0) {
    return SystemError(errno, "cannot seal the RAM tier, which needs Linux 5.1 or newer");
  }
  return std::unique_ptr<Arena>(new Arena(std::move(fd), std::move(mapping)));
}

Arena::Arena(UniqueFd fd, Mapping mapping)
    : fd_(std::move(fd)),
      mapping_(std::move(mapping)),
      toucher_([this](const std::stop_token& stop) { Touch(stop); }) {}

void Arena::Touch(const std::stop_token& stop) {
  NameThisThread("kvtier-touch");
  setpriority(PRIO_PROCESS, gettid(), kLowestPriority);
  // Neither advice changes a byte, so both are safe beside running transfers. Huge pages make
  // direct I/O cheaper; collapsing needs one page to start from, and may fail. If populating fails,
  // as before Linux 5.14, pages are allocated on first use instead.
  for (Bytes done; done < size() && !stop.stop_requested();) {
    const Bytes step = std::min(kHugePageSize, size() - done);
    madvise(at(done), 1, MADV_POPULATE_WRITE);
    madvise(at(done), step.count(), kCollapse);
    if (madvise(at(done), step.count(), MADV_POPULATE_WRITE) != 0) return;
    done += step;
    touched_ = done.count();
  }
}

}  // namespace kvtier
