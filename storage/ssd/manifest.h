#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "kvtier/namespace.h"

namespace kvtier {

inline constexpr uint32_t kFormatVersion = 1;
inline constexpr size_t kStoreIdBytes = 16;

// The small file that marks a directory as part of a store. It lies outside the index, and every
// segment's checksum depends on it, so neither an old index nor old data can outlive it.
struct Manifest {
  std::string store_id;
  uint32_t directory_number = 0;
  uint32_t directory_count = 1;
  // By the SHA-256 of a model's name. Segments of any other generation are outdated.
  std::map<Digest, uint64_t> generations;
  uint64_t default_generation = 0;

  uint64_t GenerationOf(std::string_view model) const;
  // An empty `model` stands for all. Fails if too many models would have a generation of their own.
  absl::Status Raise(std::string_view model, uint64_t step);
  bool operator==(const Manifest&) const = default;
};

// Gives nullopt if the file is missing or damaged, and an error if it has a newer format.
absl::StatusOr<std::optional<Manifest>> ReadManifest(const std::filesystem::path& directory);

// Atomic, and durable on return.
absl::Status WriteManifest(const std::filesystem::path& directory, const Manifest& manifest);

}  // namespace kvtier
