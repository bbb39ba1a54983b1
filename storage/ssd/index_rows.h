// The encoding of the index's blobs; see docs/reference/disk-format.md. Decoding trusts nothing.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "storage/ssd/index_records.h"

namespace kvtier {

std::string EncodeExtents(const ExtentList& extents);
std::optional<ExtentList> DecodeExtents(std::string_view bytes);

// Carries a checksum of its own, because segments' checksums do not cover a namespace's shape.
std::string EncodeNamespace(const NamespaceRecord& record);
std::optional<NamespaceRecord> DecodeNamespace(NamespaceRow row, std::string_view bytes);

// Whether the fields are within their limits and the extents are no larger than the segment.
bool IsWellFormed(const SegmentRecord& record);

}  // namespace kvtier
