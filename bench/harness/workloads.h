#pragma once

#include <cstdint>
#include <vector>

#include "bench/harness/trace.h"

namespace kvtier::bench {

// Chats that share a system prompt and grow by a few blocks each turn. Element t holds every
// conversation's turn t, in random order.
std::vector<Trace> GrowingConversations(size_t conversations, size_t turns, uint64_t seed);

}  // namespace kvtier::bench
