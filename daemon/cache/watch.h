// What a worker is told of a namespace that it watches. cache.proto explains the fields.
#pragma once

#include <memory>
#include <string>
#include <vector>

namespace kvtier::daemon {

enum class WatchId : uint64_t {};

// Shared, so that a snapshot copies no note.
using Note = std::shared_ptr<const std::string>;

struct WatchedPosition {
  std::string key;
  std::string parent;
  bool stored = false;
  bool in_ram = false;
  bool on_ssd = false;
  bool has_every_group = false;
  Note note;
};

enum class Reset : uint8_t { kNone, kStart, kOverflow, kMassChange };

// A short piece of a watch. After a reset, the steps up to one with `ends_snapshot` list the stored
// positions, in any order. The later steps list positions that may have changed.
struct WatchStep {
  Reset reset = Reset::kNone;
  std::vector<WatchedPosition> positions;
  bool ends_snapshot = false;
};

}  // namespace kvtier::daemon
