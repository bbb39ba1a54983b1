#include "storage/numa.h"

#include <numa.h>
#include <numaif.h>
#include <sched.h>

#include <algorithm>
#include <map>

namespace kvtier {

std::vector<NumaNode> UsableNumaNodes() {
  int policy = 0;
  const bool may_place =
      get_mempolicy(&policy, nullptr, 0, nullptr, 0) == 0 && policy == MPOL_DEFAULT;
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) != 0) return {{}};
  std::map<int, std::vector<int>> cpus_by_node;
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (CPU_ISSET(cpu, &allowed))
      cpus_by_node[may_place ? std::max(numa_node_of_cpu(cpu), 0) : 0].push_back(cpu);
  }
  std::vector<NumaNode> nodes;
  nodes.reserve(cpus_by_node.size());
  for (auto& [id, cpus] : cpus_by_node) nodes.push_back({id, std::move(cpus)});
  return nodes;
}

std::optional<int> NumaNodeOf(const std::byte* page) {
  int id = 0;
  if (get_mempolicy(&id, nullptr, 0, const_cast<std::byte*>(page), MPOL_F_NODE | MPOL_F_ADDR) != 0)
    return std::nullopt;
  return id;
}

// It fails for a node that has no memory, or whose memory the cgroup forbids. The kernel then
// chooses the pages as usual.
void PreferNumaNode(std::span<std::byte> memory, int id) {
  bitmask* mask = numa_bitmask_setbit(numa_allocate_nodemask(), id);
  mbind(memory.data(), memory.size(), MPOL_PREFERRED, mask->maskp, mask->size + 1, 0);
  numa_bitmask_free(mask);
}

}  // namespace kvtier
