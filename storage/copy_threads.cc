#include "storage/copy_threads.h"

namespace kvtier {

CopyThreads::CopyThreads(const Arena& arena) : parts_(arena.parts()) {
  for (const NumaNode& node : arena.nodes()) {
    const size_t threads = CopyThreadsFor(node.cpus.size());
    // With one node, the threads follow whatever affinity the process is given later.
    pools_.emplace_back("kvtier-copy", threads,
                        parts_.count() > 1 ? node.cpus : std::vector<int>());
    most_on_a_node_ = std::max(most_on_a_node_, threads);
  }
}

void CopyThreads::Join() {
  for (ThreadPool& pool : pools_) pool.Join();
}

}  // namespace kvtier
