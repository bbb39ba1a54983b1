// Describes where KV lies in a region: a set of buffers that a worker shares with the daemon.
#pragma once

#include <cstdint>
#include <vector>

#include "kvtier/units.h"

namespace kvtier {

struct Stride {
  uint64_t count = 1;
  Bytes stride;
};

// Where one tensor keeps each block. Block b is the runs of `run` bytes at
//   offset + b * block_stride + i0 * repeats[0].stride + i1 * repeats[1].stride + ...
// with the last repeat varying fastest. Derive these from the tensor's pointer and strides, never
// from its shape.
struct Plane {
  uint32_t buffer = 0;
  Bytes offset;
  Bytes block_stride;
  Bytes run;
  std::vector<Stride> repeats;
};

// A paged KV cache. A segment's bytes are ordered by plane, then by block, then by run.
struct Layout {
  uint32_t block_count = 0;
  std::vector<Plane> planes;
};

struct Range {
  uint32_t buffer = 0;
  Bytes offset;
  Bytes size;

  bool operator==(const Range&) const = default;
};

// The part of a region that holds one segment. Give either block ids or byte ranges, not both.
struct Footprint {
  std::vector<uint32_t> blocks;
  std::vector<Range> ranges;
};

}  // namespace kvtier
