#include "storage/ssd/budget.h"

#include <algorithm>

#include "base/errors.h"
#include "base/size_text.h"
#include "storage/extent.h"

namespace kvtier {

absl::StatusOr<SsdBudget> SsdBudget::Divide(Bytes total, size_t directories, Bytes set_aside) {
  const Bytes smallest = MiB(4) * directories;
  if (total < smallest) {
    return Invalid("--ssd {} leaves no room beside the index; give it at least {}",
                   FormatSize(total), FormatSize(smallest));
  }
  SsdBudget budget{.total = total};
  budget.index = RoundDown(std::clamp(total / 64, std::min(total / 16, MiB(2)), GiB(2)), kPageSize);
  budget.log = RoundDown(std::clamp(total / 256, KiB(512), MiB(32)), kPageSize);
  // Directories, manifests, and the trees in which the file system lists a file's extents.
  const Bytes file_system = KiB(64) * directories + total / 4096;
  const Bytes unit = directories > 1 ? kStripeSize * directories : kPageSize;
  budget.data = RoundDown(total - budget.index - budget.log - file_system - set_aside, unit);
  return budget;
}

Bytes BudgetThatKeeps(Bytes stored, Bytes data, size_t directories) {
  for (Bytes total = RoundUp(stored, MiB(1));; total += MiB(1)) {
    const absl::StatusOr<SsdBudget> parts = SsdBudget::Divide(total, directories);
    if (data == Bytes(0) || (parts.ok() && parts->data >= data)) return total;
  }
}

}  // namespace kvtier
