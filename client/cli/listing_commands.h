#pragma once

#include <string>

#include "base/command_line.h"

namespace kvtier {

// kvtier ls and kvtier top.
class ListingCommands {
 public:
  explicit ListingCommands(Command& program);

  // Runs the one that was chosen, and gives the exit code.
  int Run(const std::string& runtime_dir, bool json) const;

  Command ls;
  Command top;

 private:
  std::string tenant_;
  std::string model_;
  uint64_t interval_seconds_ = 2;
  uint64_t frames_ = 0;
};

}  // namespace kvtier
