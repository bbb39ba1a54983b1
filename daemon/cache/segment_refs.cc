#include "daemon/cache/segment_refs.h"

#include <algorithm>

#include "base/errors.h"

namespace kvtier::daemon {

absl::Status CheckShard(const Shape& shape, uint32_t shard) {
  if (shard < shape.shards()) return absl::OkStatus();
  return Invalid("shard is {}, but the namespace has {} shards", shard, shape.shards());
}

absl::StatusOr<std::vector<TransferItem>> ItemsByPosition(const Shape& shape,
                                                          const std::vector<SegmentRef>& refs,
                                                          std::string_view field) {
  if (refs.empty()) return Invalid("{} is empty; name at least one segment", field);
  std::vector<TransferItem> items;
  items.reserve(refs.size());
  for (size_t i = 0; i < refs.size(); ++i) {
    if (refs[i].group >= shape.groups.size()) {
      return Invalid("{}[{}]: group is {}, but the namespace has {} groups", field, i,
                     refs[i].group, shape.groups.size());
    }
    items.push_back({refs[i], i});
  }
  std::stable_sort(items.begin(), items.end(), [](const TransferItem& a, const TransferItem& b) {
    return a.ref.position < b.ref.position;
  });
  return items;
}

}  // namespace kvtier::daemon
