#pragma once

#include <memory>
#include <random>

#include "bench/replay/replay.h"
#include "kvtier/client.h"

namespace kvtier::bench {

// Stands in for an engine: a paged cache with separate K and V planes in a registered region, whose
// blocks are handed out in random order.
class ReplayWorker {
 public:
  static absl::StatusOr<std::unique_ptr<ReplayWorker>> Attach(const ReplayOptions& options,
                                                              size_t longest_request);

  absl::Status Serve(const TraceRequest& request, ReplayReport& report);

 private:
  explicit ReplayWorker(const ReplayOptions& options)
      : options_(options), client_({.runtime_dir = options.runtime_dir}) {}

  // Returns the length that was restored.
  absl::StatusOr<uint32_t> Restore(KeySpan keys, Tokens tail, ReplayReport& report);
  absl::Status Publish(KeySpan keys, uint32_t from);
  // Places as many positions as the region has blocks for.
  std::vector<Placement> Place(uint32_t from, uint32_t to);
  std::span<std::byte> BytesOf(const Placement& placement, size_t plane) const;

  const ReplayOptions options_;
  Client client_;
  Namespace space_;
  SharedMemory memory_;
  Layout layout_;
  Region region_;
  std::vector<uint32_t> blocks_;
  std::minstd_rand random_;
};

}  // namespace kvtier::bench
