#include "storage/ssd/index_records.h"

namespace kvtier {

Bytes IndexCost(const NamespaceRecord& record) {
  return Bytes(kWorstFill *
               (96 + record.model.size() + (record.tenant ? record.tenant->size() + 8 : 0) +
                (record.fields.empty() ? 0 : record.fields.size() + 8) +
                6 * record.shape.groups.size()));
}

Bytes IndexCost(size_t key_bytes, size_t extent_count) {
  return Bytes(kWorstFill * (40 + 2 * key_bytes + 12 * extent_count));
}

Bytes NoteCost(size_t note_bytes) { return Bytes(kWorstFill * (note_bytes + 10)); }

}  // namespace kvtier
