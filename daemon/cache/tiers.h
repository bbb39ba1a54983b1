#pragma once

#include <span>
#include <vector>

#include "daemon/cache/gpu_space.h"
#include "daemon/cache/ram_space.h"
#include "daemon/cache/ssd_sizer.h"

namespace kvtier::daemon {

// What is stored where. Leases, loads and holds work on this.
struct Tiers {
  explicit Tiers(const CacheConfig& config) : context{config} {}

  // As Namespace::Find, if the keys pass CheckLinks. A worker's word beats the index's: a link that
  // only the index vouches for gives way.
  absl::StatusOr<std::vector<Node*>> FindChain(const Namespace& space, KeySpan keys);
  // Makes each node the parent of the next, where both exist. The chain must come from FindChain.
  void Link(const std::vector<Node*>& chain);
  // A request passed through these stored segments, in prompt order. Those that only RAM holds are
  // offered to the SSD.
  void Use(std::span<Segment* const> chain);
  // Evicts until there are fewer than `max_entries`; false if too many are in use.
  bool MakeRoomForEntry();
  // Evicts one segment from the SSD for an operator; false if all are in use or pinned. A chain
  // whose tip only RAM holds loses that tip first, if nothing else can go.
  bool ShrinkSsd();
  // Half of the slowest tier, so that the cache can still work.
  Bytes PinLimit() const;
  // False if that would pass the limit. A pinned segment is written to the SSD whatever its score.
  bool SetPinned(Segment& segment, bool pinned);
  // Adds a row that the index held at start-up; false if it is unusable or does not fit.
  bool Recover(Namespace& space, const SegmentRecord& record);

  CoreContext context;
  const std::unique_ptr<Policy> policy =
      MakePolicy(context.config.policy, context.config.max_entries, context.costs);
  Inventory inventory{*policy, [this](Segment& segment) { gpu.Settle(segment); }};
  SsdHealth health{context};
  SsdSpace ssd{context, inventory};
  SsdSizer sizer{context, ssd, health, [this] { return ShrinkSsd(); }};
  WriteBehind writes{context, inventory, ssd, health};
  RamSpace ram{context, inventory, writes, health};
  GpuSpace gpu{context, inventory};
  size_t next_tip = 0;  // Where ShrinkSsd goes on looking.
};

}  // namespace kvtier::daemon
