// The prompts of a cell. Every backend and every arm gets these, in this order.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "bench/harness/trace.h"
#include "kvtier/keys.h"

namespace kvtier::bench::gate {

// What a request that returns to a prefix adds its new tokens to.
enum class Growth : uint8_t {
  kFixed,     // The bare prefix, as with questions about a document.
  kTurns,     // The latest prompt on it, as in a chat.
  kBranches,  // Any earlier prompt on it, as with agents.
};

enum class Order : uint8_t {
  kRandom,  // New prefixes keep coming, and one is returned to as often as it has been used.
  kCycle,   // All prefixes come first, and are then returned to in turn.
};

struct WorkloadSpec {
  Tokens prefix{1024};
  Tokens suffix{32};
  Growth growth = Growth::kFixed;
  Order order = Order::kRandom;
  double repetition = 0.75;  // The share of requests that return to a prefix.
  uint64_t requests = 64;
  uint64_t seed = 1;
  // A file to replay. Of the fields above, only the requests and the seed then count.
  std::string trace;
  Tokens trace_block = kTraceBlock;
  uint64_t blocks_per_segment = 1;
};

// A document or a message. Its tokens follow from the seed.
struct Piece {
  uint32_t seed = 0;
  Tokens tokens;
};
using Prompt = std::vector<Piece>;
using Workload = std::vector<Prompt>;

// A prompt with this many suffixes gets its last one replaced instead of another.
inline constexpr size_t kMostTurns = 8;

Workload Generate(const WorkloadSpec& spec);

// The fault checks store a workload's first prompt, damage a part of it and restore the rest.
inline constexpr size_t kLeastFirstBlocks = 4;

// The trace's requests in order, from the first that has kLeastFirstBlocks. Each block shrinks or
// grows to one segment, so the prompts share exactly the segments that the trace's requests share.
// A partial last block keeps its proportion, and is never shared.
absl::StatusOr<Workload> Scale(const Trace& trace, const WorkloadSpec& spec, Tokens per_segment);

Tokens LengthOf(const Prompt& prompt);
KeyChain KeysOf(const Prompt& prompt, Tokens per_segment);
// In whole segments, counting a shared one once.
Tokens DistinctTokens(const Workload& workload, Tokens per_segment);
// As JSON: for each prompt, a list of [seed, tokens].
std::string ToJson(const Workload& workload);

}  // namespace kvtier::bench::gate
