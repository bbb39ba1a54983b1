// On a machine with several sockets, each CPU and each GPU reaches the memory of one "NUMA node"
// faster than the rest.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

namespace kvtier {

// Numbers the nodes that the daemon uses, from 0. The kernel's ids may have gaps.
using NumaIndex = uint8_t;

struct NumaNode {
  int id = 0;
  std::vector<int> cpus;
};

// The nodes that have a CPU which the calling thread may use, each with those CPUs. If the kernel
// has no NUMA calls, or the operator has set a memory policy, as with numactl, the whole machine
// counts as one node.
std::vector<NumaNode> UsableNumaNodes();

// The id of the node that has this page, which must be allocated already.
std::optional<int> NumaNodeOf(const std::byte* page);

// Pages that are allocated in `memory` from now on come from that node while it has any.
void PreferNumaNode(std::span<std::byte> memory, int id);

}  // namespace kvtier
