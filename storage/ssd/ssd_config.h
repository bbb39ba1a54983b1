#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "kvtier/units.h"

namespace kvtier {

class IoBackend;

enum class SsdCodec : uint8_t { kNone, kZstd };

struct SsdConfig {
  std::vector<std::string> directories;  // One for each store.
  Bytes budget;                          // For all of them together.
  Bytes min_free;
  // False when the budget is only a default, which must not cut down an existing store.
  bool may_shrink = true;
  bool io_uring = true;
  bool direct_io = true;
  SsdCodec codec = SsdCodec::kNone;  // For new writes; what is stored is read either way.
  // Lets a test put its own backend in front of the real one.
  std::function<std::unique_ptr<IoBackend>(std::unique_ptr<IoBackend>)> wrap_backend;
};

}  // namespace kvtier
