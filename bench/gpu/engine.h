#pragma once

#include <memory>
#include <string>
#include <vector>

#include "bench/gpu/paged_cache.h"
#include "bench/harness/worker.h"

namespace kvtier::bench {

// A prompt's keys follow from its number, and its bytes from its content.
struct Prompt {
  uint64_t number = 1;
  std::string_view content = "prefix";
};

// One worker, which does with its caches what an inference engine does.
class Engine {
 public:
  // It has a cache for each of `count` requests at a time.
  static absl::StatusOr<std::unique_ptr<Engine>> Create(const std::string& runtime_dir,
                                                        const gpu::Device& device,
                                                        Allocation allocation, Bytes size,
                                                        Bytes piece, size_t count = 1);

  // Each comes after the work on the cache's stream.
  PendingPublish StartPublish(const Prompt& prompt, const PagedCache& from, Duration timeout);
  PendingLoad StartLoad(const Lease& lease, const PagedCache& into, Duration timeout,
                        bool by_layer = false);
  Lease Acquire(const Prompt& prompt) { return worker_.Acquire(KeysOf(prompt)); }

  // These use the first cache, and fail unless all of the prompt is stored, or comes from `tier`.
  absl::Status Publish(const Prompt& prompt);
  absl::Status Load(const Prompt& prompt, Tier tier, bool by_layer = false);
  // The same, but they first fill the cache, and Restore compares every byte afterwards.
  absl::Status Store(const Prompt& prompt);
  absl::Status Restore(const Prompt& prompt, Tier tier);

  // Compares as much of the prompt as the daemon has, read into host memory, and gives its length.
  absl::StatusOr<size_t> CheckStored(const Prompt& prompt);

  PagedCache& cache(size_t index = 0) const { return *caches_[index]; }
  const std::string& name() const { return name_; }

 private:
  explicit Engine(const std::string& runtime_dir);
  KeyChain KeysOf(const Prompt& prompt) const {
    return NumberedChain(prompt.number, cache().length());
  }

  const std::string name_;
  Worker worker_;
  std::vector<std::unique_ptr<PagedCache>> caches_;
};

}  // namespace kvtier::bench
