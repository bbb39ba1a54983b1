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

absl::StatusOr<std::unique_ptr<Arena>> Arena::Create(Bytes size, std::vector<NumaNode> nodes) {
  KVTIER_ASSIGN_OR_RETURN(UniqueFd fd, CreateMemfd("kvtier-arena", size));
  KVTIER_ASSIGN_OR_RETURN(Mapping mapping,
                          Mapping::Create(fd.get(), size, Mapping::Access::kReadWrite));
  if (fcntl(fd.get(), F_ADD_SEALS,
            F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_FUTURE_WRITE | F_SEAL_SEAL) != 0) {
    return SystemError(errno, "cannot seal the RAM tier, which needs Linux 5.1 or newer");
  }
  const ArenaParts parts(size, nodes.size());
  for (size_t i = 0; nodes.size() > 1 && i < nodes.size(); ++i)
    PreferNumaNode({mapping.data() + parts[i].offset.count(), parts[i].size.count()}, nodes[i].id);
  return std::unique_ptr<Arena>(new Arena(std::move(fd), std::move(mapping), std::move(nodes)));
}

Arena::Arena(UniqueFd fd, Mapping mapping, std::vector<NumaNode> nodes)
    : fd_(std::move(fd)),
      mapping_(std::move(mapping)),
      nodes_(std::move(nodes)),
      toucher_([this](const std::stop_token& stop) { Touch(stop); }) {}

std::optional<NumaIndex> Arena::IndexOf(std::optional<int> node_id) const {
  for (size_t i = 0; nodes_.size() > 1 && i < nodes_.size(); ++i) {
    if (nodes_[i].id == node_id) return i;
  }
  return std::nullopt;
}

void Arena::Touch(const std::stop_token& stop) {
  NameThisThread("kvtier-touch");
  setpriority(PRIO_PROCESS, gettid(), kLowestPriority);
  // Each part is filled from its start, so they take turns.
  const ArenaParts all = parts();
  for (Bytes done; touched() < size(); done += kHugePageSize) {
    for (size_t node = 0; node < all.count(); ++node) {
      const Bytes step = std::min(kHugePageSize, all[node].size - std::min(done, all[node].size));
      if (stop.stop_requested() || !PopulateWithHugePages(at(all[node].offset + done), step))
        return;
      touched_ += step.count();
    }
  }
}

}  // namespace kvtier
