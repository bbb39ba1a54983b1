#pragma once

#include <atomic>
#include <memory>
#include <thread>

#include "base/posix.h"
#include "storage/arena_allocator.h"

namespace kvtier {

// The RAM tier's memory: one memfd of fixed size. This object's mapping is the only writable one
// that can ever exist, so the descriptor is safe to hand to workers. A first touch is many times
// slower than a copy, so a background thread allocates the pages while the daemon already serves.
class Arena {
 public:
  // Each of `nodes` gets a part.
  static absl::StatusOr<std::unique_ptr<Arena>> Create(Bytes size, std::vector<NumaNode> nodes);

  std::byte* at(Bytes offset) const { return mapping_.data() + offset.count(); }
  Bytes size() const { return mapping_.size(); }
  int fd() const { return fd_.get(); }
  Bytes touched() const { return Bytes(touched_.load()); }  // The background thread's progress.
  const std::vector<NumaNode>& nodes() const { return nodes_; }
  ArenaParts parts() const { return {size(), nodes_.size()}; }
  // Gives no value for a node that has no part, nor while there is only one part.
  std::optional<NumaIndex> IndexOf(std::optional<int> node_id) const;

 private:
  Arena(UniqueFd fd, Mapping mapping, std::vector<NumaNode> nodes);
  void Touch(const std::stop_token& stop);

  UniqueFd fd_;
  Mapping mapping_;
  const std::vector<NumaNode> nodes_;
  std::atomic<uint64_t> touched_ = 0;
  std::jthread toucher_;
};

}  // namespace kvtier
