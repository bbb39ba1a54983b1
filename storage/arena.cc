#include "storage/arena.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>

#include "base/errors.h"
#include "base/huge_pages.h"
#include "base/thread_pool.h"

namespace kvtier {
namespace {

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
  for (Bytes done; done < size() && !stop.stop_requested();) {
    const Bytes step = std::min(kHugePageSize, size() - done);
    if (!PopulateWithHugePages(at(done), step)) return;
    done += step;
    touched_ = done.count();
  }
}

}  // namespace kvtier
