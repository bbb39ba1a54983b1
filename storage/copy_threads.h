#pragma once

#include <deque>

#include "base/thread_pool.h"
#include "storage/arena.h"

namespace kvtier {

// How many threads copy on a NUMA node with this many CPUs. A fraction of a large node's cores
// fills its memory bus, and more would only take cores from the engines.
constexpr size_t CopyThreadsFor(size_t cpus) { return std::clamp<size_t>(cpus, 1, 4 + cpus / 4); }

// The threads that copy and checksum segments. Each of the arena's NUMA nodes has a pool, which
// keeps to that node's CPUs.
//
// Thread-safe.
class CopyThreads {
 public:
  explicit CopyThreads(const Arena& arena);

  ThreadPool& On(NumaIndex node) { return pools_[node]; }
  // The pool on the node where these bytes of the arena begin.
  ThreadPool& Near(const ExtentList& extents) { return On(parts_.NodeAt(extents.front().offset)); }
  // A task may post to another node's pool, so all transfers must have ended first.
  void Join();

  size_t nodes() const { return pools_.size(); }
  size_t most_on_a_node() const { return most_on_a_node_; }

 private:
  const ArenaParts parts_;
  std::deque<ThreadPool> pools_;
  size_t most_on_a_node_ = 0;
};

}  // namespace kvtier
