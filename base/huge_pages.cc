#include "base/huge_pages.h"

#include <sys/mman.h>

#include <algorithm>

#include "base/posix.h"

namespace kvtier {

bool PopulateWithHugePages(std::byte* start, Bytes size) {
  // MADV_COLLAPSE of Linux 6.1, which Debian 12's C library does not name yet.
  constexpr int kCollapse = 25;
  for (Bytes done; done < size; done += kHugePageSize) {
    std::byte* page = start + done.count();
    const size_t step = std::min(kHugePageSize, size - done).count();
    // Collapsing needs one page to start from, and may fail.
    madvise(page, 1, MADV_POPULATE_WRITE);
    madvise(page, step, kCollapse);
    if (madvise(page, step, MADV_POPULATE_WRITE) != 0) return false;
  }
  return true;
}

}  // namespace kvtier
