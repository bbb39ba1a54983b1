// A whole worker: restores what is cached of one prompt, "computes" the rest, and publishes it.
#include <algorithm>
#include <iostream>
#include <numeric>

#include "kvtier/client.h"

int main() {
  using namespace kvtier;
  constexpr Tokens kTokensPerSegment{16};
  constexpr uint32_t kBlocks = 64;
  constexpr Bytes kBlock = KiB(32);

  // Once, at start-up. The paged cache is one tensor of K blocks followed by one of V blocks.
  Client client;
  const Namespace space = client
                              .Open({.model = "example",
                                     .layout = "k-then-v",
                                     .hash_scheme = std::string(kTokenHashScheme),
                                     .shape = {kTokensPerSegment}})
                              .value();
  const SharedMemory memory = SharedMemory::Create(kBlock * kBlocks * 2).value();
  const Plane k{.block_stride = kBlock, .run = kBlock};
  const Plane v{.offset = kBlock * kBlocks, .block_stride = kBlock, .run = kBlock};
  const Region region = client.Register({memory.buffer()}, {kBlocks, {k, v}}).value();

  // For each request. Here position p goes into block p.
  std::vector<uint32_t> prompt(70);
  std::iota(prompt.begin(), prompt.end(), 1);
  const KeyChain keys = HashTokens(prompt, kTokensPerSegment);
  const auto place = [&](uint32_t from, size_t to) {
    std::vector<Placement> placements;
    for (uint32_t p = from; p < to; ++p)
      placements.push_back({.position = p, .region = region, .footprint = {.blocks = {p}}});
    return placements;
  };

  const Lease lease = client.Acquire(space, keys);
  const PendingLoad load = client.Load(lease, place(0, lease.length()));
  const LoadResult loaded = load.Wait();
  if (!loaded.status.ok()) std::cerr << "cold prefill: " << loaded.status << '\n';
  // Immediate unless the load timed out. An engine would take other blocks instead of waiting.
  load.BlocksAreFree(Duration::max());

  for (size_t block = loaded.valid_length; block < keys.size(); ++block) {
    for (const Plane& plane : {k, v})
      std::fill_n(&memory.bytes()[(plane.offset + kBlock * block).count()], kBlock.count(),
                  std::byte{42});
  }
  const PublishResult published =
      client.Publish(space, keys, place(loaded.valid_length, keys.size())).Wait();
  std::cout << "restored " << loaded.valid_length << " of " << keys.size()
            << " segments, published " << published.Count(Outcome::kStored) << '\n';
}
