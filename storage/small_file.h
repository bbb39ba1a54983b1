// Files that are read and replaced whole.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace kvtier {

// No value if there is no such file. Any other failure has the code kUnavailable.
absl::StatusOr<std::optional<std::string>> ReadSmallFile(const std::filesystem::path& path);

// Atomic, and durable on return. It writes `path`.new first, so calls for a path must not overlap.
absl::Status ReplaceSmallFile(const std::filesystem::path& path, std::string_view content);

// Atomic, and durable on return. Both paths lie in one directory.
absl::Status RenameDurably(const std::filesystem::path& from, const std::filesystem::path& to);

// Creates the directory and its missing ancestors, durably and with mode 0700.
absl::Status CreatePrivateDirectory(const std::filesystem::path& path);

// The path itself if it exists, else its nearest ancestor that does.
std::filesystem::path NearestExisting(const std::filesystem::path& path);

}  // namespace kvtier
