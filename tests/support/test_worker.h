#pragma once

#include <string>
#include <vector>

#include "kvtier/client.h"

namespace kvtier {

enum class Path { kRegion, kPrivate, kInline };

// A chain of `length` keys. Chains of one `name` are prefixes of each other.
KeyChain ChainNamed(uint32_t name, size_t length);

// A client whose payloads follow from their keys. Position p uses block p of its region.
class TestWorker {
 public:
  TestWorker(const std::string& runtime_dir, Bytes segment_size, uint32_t blocks,
             const NamespaceSpec& spec = Spec(""));
  static NamespaceSpec Spec(const std::string& tenant = "") {
    return {.model = "test", .tenant = tenant, .shape = {.tokens_per_segment = Tokens(16)}};
  }

  PublishResult Publish(KeySpan keys, Path path = Path::kRegion,
                        const TransferOptions& options = {});
  // Acquires and loads. Fails the test unless every byte up to the valid length is right.
  LoadResult Restore(KeySpan keys, Path path = Path::kRegion, const TransferOptions& options = {});
  LoadResult Load(const Lease& lease, KeySpan keys, Path path = Path::kRegion,
                  const TransferOptions& options = {});

  void Fill(KeySpan keys, uint32_t shard = 0);
  std::vector<Placement> Place(uint32_t from, uint32_t to) const;
  std::span<std::byte> Block(uint32_t position) const;

  const Bytes segment;
  Client client;
  const Namespace space;
  const SharedMemory memory;
  Region region;
  Hit last_hit;
};

}  // namespace kvtier
