#pragma once

#include <filesystem>
#include <memory>

#include "absl/status/statusor.h"

namespace kvtier::bench {

// A new directory, removed with its content when the last copy of this goes.
class TempDir {
 public:
  // By default in $TMPDIR or /var/tmp, since /tmp is often not on a disk.
  static absl::StatusOr<TempDir> Create(const std::string& parent = "");

  std::string operator/(std::string_view name) const { return *path_ / name; }
  std::string path() const { return *path_; }

 private:
  std::shared_ptr<const std::filesystem::path> path_;
};

}  // namespace kvtier::bench
