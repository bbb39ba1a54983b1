#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "kvtier/units.h"

namespace kvtier {

class IoBackend;

struct SsdConfig {
  std::vector<std::string> directories;
  Bytes budget;
  Bytes min_free;
  // False when the budget is only a default, which must not cut down an existing store.
  bool may_shrink = true;
  bool io_uring = true;
  bool direct_io = true;
  // Lets a test put its own backend in front of the real one.
  std::function<std::unique_ptr<IoBackend>(std::unique_ptr<IoBackend>)> wrap_backend;
};

}  // namespace kvtier
