// A namespace holds the segments of workers that produce identical KV for the same prompt.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "kvtier/units.h"

namespace kvtier {

using Digest = std::array<unsigned char, 32>;

// Which segments must be stored for a prefix to count as a hit.
enum class HitRule : uint8_t {
  kEverySegment,    // Full attention: every segment of the prefix.
  kTrailingWindow,  // Sliding attention: the last `window_segments` of the prefix.
  kSnapshot,        // Recurrent state: the segment at the end of the prefix.
};

// Layers that share a hit rule.
struct Group {
  HitRule rule = HitRule::kEverySegment;
  uint32_t window_segments = 0;  // For kTrailingWindow only.
  bool replicated = false;       // All tensor-parallel ranks have the same bytes, as with MLA.

  bool operator==(const Group&) const = default;
};

// The part of a namespace that decides what a hit needs. A rank's shard number is
// `pipeline_rank * tensor_parallel + tensor_rank`.
struct Shape {
  Tokens tokens_per_segment;
  std::vector<Group> groups = {Group{}};
  uint32_t tensor_parallel = 1;
  uint32_t pipeline_parallel = 1;

  uint32_t shards() const { return tensor_parallel * pipeline_parallel; }
  bool operator==(const Shape&) const = default;
};

// Everything that changes the bytes of a segment. Workers share segments only if all of it is
// equal. Leave out process ids, addresses and device ordinals, so that entries survive restarts.
struct NamespaceSpec {
  std::string model;
  std::string engine;
  std::string engine_format;
  std::string weights;
  std::string quantization;
  std::string key_dtype;
  std::string value_dtype;
  std::string rope;
  std::string layout;
  uint32_t first_layer = 0;
  uint32_t layer_count = 0;
  std::string hash_scheme;
  std::string tenant;
  std::map<std::string, std::string> extras;
  Shape shape;
};

absl::Status Validate(const Shape& shape);
absl::Status Validate(const NamespaceSpec& spec);

// The namespace's id; docs/reference/protocol.md defines it.
Digest DigestOf(const NamespaceSpec& spec);

}  // namespace kvtier
