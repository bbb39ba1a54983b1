#pragma once

#include <span>
#include <vector>

#include "daemon/cache/gpu_space.h"
#include "daemon/cache/ram_space.h"

namespace kvtier::daemon {

// What is stored where. Leases, loads and holds work on this.
struct Tiers {
  explicit Tiers(const CacheConfig& config) : context{config} {}

  // Makes each node the parent of the next, where both exist. The chain must have passed
  // CheckLinks.
  void Link(const std::vector<Node*>& chain);
  // A request passed through these stored segments, in prompt order. Those that only RAM holds are
  // offered to the SSD.
  void Use(std::span<Segment* const> chain);
  // Evicts until there are fewer than `max_entries`; false if too many are in use.
  bool MakeRoomForEntry();
  // Adds a row that the index held at start-up; false if it is unusable or does not fit.
  bool Recover(Namespace& space, const SegmentRecord& record);

  CoreContext context;
  const std::unique_ptr<Policy> policy =
      MakePolicy(context.config.policy, context.config.max_entries, context.costs);
  Inventory inventory{*policy, [this](Segment& segment) { gpu.Free(segment); }};
  SsdSpace ssd{context, inventory};
  WriteBehind writes{context, inventory, ssd};
  RamSpace ram{context, inventory, writes};
  GpuSpace gpu{context, inventory};
};

}  // namespace kvtier::daemon
