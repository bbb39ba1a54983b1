#include "tests/support/test_worker.h"

#include <algorithm>

#include "bench/harness/payload.h"
#include "tests/support/checks.h"

namespace kvtier {

KeyChain ChainNamed(uint32_t name, size_t length) {
  return HashTokens(std::vector(length, name), Tokens(1));
}

TestWorker::TestWorker(const std::string& runtime_dir, Bytes segment_size, uint32_t blocks,
                       const NamespaceSpec& spec)
    : segment(segment_size),
      client({.runtime_dir = runtime_dir}),
      space(Must(client.Open(spec))),
      memory(Must(SharedMemory::Create(segment * blocks))),
      region(Must(client.Register({memory.buffer()},
                                  {blocks, {{.block_stride = segment, .run = segment}}}))) {}

std::span<std::byte> TestWorker::Block(uint32_t position) const {
  return memory.bytes().subspan((segment * position).count(), segment.count());
}

std::vector<Placement> TestWorker::Place(uint32_t from, uint32_t to) const {
  std::vector<Placement> placements;
  for (uint32_t position = from; position < to; ++position)
    placements.push_back({position, 0, region, {.blocks = {position}}});
  return placements;
}

void TestWorker::Fill(KeySpan keys, uint32_t shard) {
  for (uint32_t position = 0; position < keys.size(); ++position)
    bench::FillPayload(keys[position], shard, Block(position));
}

PublishResult TestWorker::Publish(KeySpan keys, Path path, const TransferOptions& options) {
  Fill(keys, options.shard);
  if (path == Path::kRegion)
    return client.Publish(space, keys, Place(0, keys.size()), options).Wait();
  std::vector<Source> sources;
  for (uint32_t position = 0; position < keys.size(); ++position)
    sources.push_back({position, 0, Block(position)});
  return path == Path::kPrivate ? client.Store(space, keys, sources, options)
                                : client.Write(space, keys, sources, options);
}

LoadResult TestWorker::Restore(KeySpan keys, Path path, const TransferOptions& options) {
  Lease lease = client.Acquire(space, keys);
  last_hit = lease.hit();
  LoadResult result = Load(lease, keys, path, options);
  lease.Release();
  return result;
}

LoadResult TestWorker::Load(const Lease& lease, KeySpan keys, Path path,
                            const TransferOptions& options) {
  std::vector<Target> targets;
  for (uint32_t position = lease.token().have; position < lease.length(); ++position) {
    std::ranges::fill(Block(position), std::byte{0});
    targets.push_back({position, 0, Block(position)});
  }
  LoadResult result =
      path == Path::kRegion
          ? client.Load(lease, Place(lease.token().have, lease.length()), options).Wait()
      : path == Path::kPrivate ? client.Restore(lease, targets, options)
                               : client.Read(lease, targets, options);
  for (uint32_t position = lease.token().have; position < result.valid_length; ++position) {
    if (!bench::IsPayload(keys[position], options.shard, Block(position)))
      FAIL("position " << position << " came back wrong");
  }
  return result;
}

}  // namespace kvtier
