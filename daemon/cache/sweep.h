// What an operator asks of many segments at once.
#pragma once

#include <optional>
#include <string>

#include "base/enum_array.h"
#include "storage/ssd/index_records.h"

namespace kvtier::daemon {

enum class Chore : uint8_t {
  kRemoveOutdated,
  kRemoveIdle,
  kEvictDown,  // The slowest tier, in the policy's order.
  kCountUnpinned,
  kPin,
  kUnpin,
};

// The namespaces that an operator names.
struct Scope {
  bool Has(const NamespaceRecord& record) const {
    return (model.empty() || record.model == model) &&
           (!tenant || record.tenant.value_or("") == *tenant);
  }

  std::string model;                  // Empty for all.
  std::optional<std::string> tenant;  // No value for all.
};

// One chore and its progress. The caller passes it to Cache::Continue until it is done, and lets
// other calls in between.
struct Sweep {
  Chore chore = Chore::kRemoveIdle;
  Scope scope;      // kRemoveOutdated ignores it, and kEvictDown ignores its model.
  std::string key;  // For pins: only this key and its ancestors.
  Duration idle{};
  Bytes down_to;

  size_t next = 0;
  uint64_t segments = 0;
  Bytes bytes;
  PerTier<Bytes> freed;
  Bytes spared_bytes;  // In use or pinned, and so left as they were.
};

}  // namespace kvtier::daemon
