#include "bench/harness/workloads.h"

#include <algorithm>
#include <random>

namespace kvtier::bench {

std::vector<Trace> GrowingConversations(size_t conversations, size_t turns, uint64_t seed) {
  std::mt19937_64 random(seed);
  uint64_t next_id = 2;
  Trace latest(conversations, TraceRequest{.ids = {0, 1}});
  std::vector<Trace> by_turn;
  for (size_t turn = 0; turn < turns; ++turn) {
    for (TraceRequest& request : latest) {
      for (uint64_t added = 2 + random() % (turn == 0 ? 10 : 3); added > 0; --added)
        request.ids.push_back(next_id++);
      request.input = kTraceBlock * request.ids.size() + Tokens(random() % kTraceBlock.count());
    }
    std::shuffle(latest.begin(), latest.end(), random);
    by_turn.push_back(latest);
  }
  return by_turn;
}

}  // namespace kvtier::bench
