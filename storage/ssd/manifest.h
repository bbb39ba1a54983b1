#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "storage/generations.h"

namespace kvtier {

inline constexpr uint32_t kFormatVersion = 3;
inline constexpr size_t kStoreIdBytes = 16;
// Two copies of a manifest with this many models fit in what the budget keeps for each directory.
inline constexpr size_t kMostModelsInManifest = 600;

// The small file that marks a directory as a store. It lies outside the index, and every segment's
// checksum depends on its store id, so neither an old index nor old data can outlive it.
struct Manifest {
  std::string store_id;
  // A copy of the daemon's generations, in case the store is ever opened without them.
  Generations generations;
  // The count is more than one only for a part of a striped store; see unstripe.h.
  uint32_t directory_number = 0;
  uint32_t directory_count = 1;
  uint32_t version = kFormatVersion;  // As it was read. It is always written as the present one.

  bool operator==(const Manifest&) const = default;
};

// Gives nullopt if the file is missing or damaged, kFailedPrecondition if it has a newer format,
// and kUnavailable if it cannot be read.
absl::StatusOr<std::optional<Manifest>> ReadManifest(const std::filesystem::path& directory);

// Atomic, and durable on return.
absl::Status WriteManifest(const std::filesystem::path& directory, const Manifest& manifest);

}  // namespace kvtier
