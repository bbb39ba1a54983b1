#pragma once

#include <string>
#include <vector>

namespace kvtier::daemon {

// What a reload did; see ReloadStatus in admin.proto.
struct Reloaded {
  std::string failure;
  std::vector<std::string> applied;
  std::vector<std::string> need_restart;
  std::vector<std::string> warnings;
};

}  // namespace kvtier::daemon
