// How a segment becomes an object of the shared store; docs/operating/remote.md describes the same.
// An object is a header, the position's note, and the segment's bytes.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "storage/ssd/index_records.h"

namespace kvtier::daemon {

// The names carry the format's version, so releases with different formats can use one store.
inline constexpr std::string_view kGenerationRecords = "v1/generations";

// What the names of a tenant's objects begin with: those of one model, or of all if that is empty.
std::string FolderOfObjects(std::string_view tenant, std::string_view model);

// The first `bytes` of the digest, in hexadecimal.
std::string HexOfDigest(const Digest& digest, size_t bytes);

struct ObjectHeader {
  static constexpr size_t kEncodedBytes = 68;

  Bytes size;  // Of the segment.
  uint32_t note_bytes = 0;
  uint64_t checksum = 0;
};

// Identifies the object of one segment, in one generation of its namespace. `space` and `key` must
// outlive it.
class ObjectId {
 public:
  ObjectId(const NamespaceRecord& space, std::string_view key, uint32_t slot);

  // It shows no tenant, model or key, but it is a fingerprint of the prompt, so never log it.
  std::string Name() const;
  // Covers the id too. The segment's bytes lie at `extents` from `base`.
  uint64_t Checksum(std::string_view note, Bytes size, const std::byte* base,
                    const ExtentList& extents) const;

  std::string Encode(const ObjectHeader& header) const;
  // Fails with kDataLoss if the header is damaged, or is that of another object.
  absl::StatusOr<ObjectHeader> Decode(std::string_view bytes) const;

 private:
  const NamespaceRecord& space_;
  std::string_view key_;
  uint32_t slot_;
  Digest digest_;
};

}  // namespace kvtier::daemon
