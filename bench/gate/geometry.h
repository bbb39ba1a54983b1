// The KV caches of published models, for the modelled backend.
#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "bench/gate/workload.h"
#include "kvtier/namespace.h"

namespace kvtier::bench::gate {

// Layers that share a hit rule.
struct LayerGroup {
  Group ToGroup(Tokens per_segment) const;
  // One tensor's part of a segment.
  Bytes RunSize(Tokens per_segment) const;
  Bytes SegmentSize(Tokens per_segment) const { return RunSize(per_segment) * tensors; }
  // The first position that a hit of this length needs.
  uint32_t FirstNeeded(uint32_t length, Tokens per_segment) const;
  // The positions that an engine keeps of a prompt, ascending: all for full attention, and
  // otherwise those that let a later prompt resume at the end of any piece.
  std::vector<uint32_t> KeptPositions(const Prompt& prompt, Tokens per_segment) const;

  HitRule rule = HitRule::kEverySegment;
  uint32_t tensors = 0;
  Bytes size;  // Of one tensor: for a token, or for a snapshot the whole state.
  Tokens window;
  bool replicated = false;
};

struct Geometry {
  std::string_view model;
  std::string_view family;
  std::vector<LayerGroup> groups;
};

std::span<const Geometry> Geometries();
const Geometry* FindGeometry(std::string_view model);

}  // namespace kvtier::bench::gate
