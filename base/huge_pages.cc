#include "base/huge_pages.h"

#include <sys/mman.h>

#include <algorithm>
#include <cerrno>

#include "base/posix.h"

namespace kvtier {
namespace {

// Shared memory has no zero page, so a read allocates too. No machine has smaller pages than these.
void ReadEachPage(const volatile std::byte* start, size_t size) {
  for (size_t at = 0; at < size; at += KiB(4).count()) {
    [[maybe_unused]] const std::byte touched = start[at];
  }
}

}  // namespace

bool PopulateWithHugePages(std::byte* start, Bytes size) {
  // MADV_COLLAPSE of Linux 6.1, which Debian 12's C library does not name yet.
  constexpr int kCollapse = 25;
  for (Bytes done; done < size; done += kHugePageSize) {
    std::byte* page = start + done.count();
    const size_t step = std::min(kHugePageSize, size - done).count();
    // Collapsing needs one page to start from, and may fail.
    madvise(page, 1, MADV_POPULATE_WRITE);
    madvise(page, step, kCollapse);
    if (madvise(page, step, MADV_POPULATE_WRITE) == 0) continue;
    if (errno != EINVAL) return false;
    ReadEachPage(page, step);  // Linux before 5.14 does not know that advice.
  }
  return true;
}

}  // namespace kvtier
