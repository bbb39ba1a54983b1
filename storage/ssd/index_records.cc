#include "storage/ssd/index_records.h"

namespace kvtier {
namespace {

// SQLite rebalances a page once it is less than a third full.
constexpr size_t kWorstFill = 3;

}  // namespace

Bytes IndexCost(const NamespaceRecord& record) {
  return Bytes(kWorstFill * (96 + record.model.size() + 6 * record.shape.groups.size()));
}

Bytes IndexCost(size_t key_bytes, size_t extent_count) {
  return Bytes(kWorstFill * (40 + 2 * key_bytes + 12 * extent_count));
}

}  // namespace kvtier
