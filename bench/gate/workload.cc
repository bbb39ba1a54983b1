#include "bench/gate/workload.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <random>
#include <set>
#include <span>

#include "base/errors.h"

namespace kvtier::bench::gate {

// Only the generator's raw output is used: the standard fixes that, but not its distributions.
Workload Generate(const WorkloadSpec& spec) {
  std::mt19937_64 random(spec.seed);
  const auto piece = [&](Tokens tokens) { return Piece{static_cast<uint32_t>(random()), tokens}; };
  const uint64_t prefixes = std::max<uint64_t>(
      1, std::llround(static_cast<double>(spec.requests) * (1 - spec.repetition)));

  Workload workload;
  std::vector<size_t> prefix_of;           // By request.
  std::vector<std::vector<size_t>> users;  // By prefix.
  for (size_t request = 0; request < spec.requests; ++request) {
    const uint64_t unused = prefixes - users.size();
    const bool is_new = spec.order == Order::kCycle || request == 0
                            ? unused > 0
                            : random() % (spec.requests - request) < unused;
    Prompt prompt;
    size_t prefix = users.size();
    if (is_new) {
      users.emplace_back();
      prompt = {piece(spec.prefix)};
    } else {
      prefix = spec.order == Order::kCycle ? request % prefixes : prefix_of[random() % request];
      const std::vector<size_t>& earlier = users[prefix];
      prompt = workload[spec.growth == Growth::kBranches ? earlier[random() % earlier.size()]
                                                         : earlier.back()];
      prompt.resize(spec.growth == Growth::kFixed ? 1 : std::min(prompt.size(), kMostTurns));
    }
    prompt.push_back(piece(spec.suffix));
    workload.push_back(std::move(prompt));
    prefix_of.push_back(prefix);
    users[prefix].push_back(request);
  }
  return workload;
}

absl::StatusOr<Workload> Scale(const Trace& trace, const WorkloadSpec& spec, Tokens per_segment) {
  const size_t group = spec.blocks_per_segment;
  const std::span requests(std::ranges::find_if(trace,
                                                [&](const TraceRequest& request) {
                                                  return request.ids.size() >=
                                                         kLeastFirstBlocks * group;
                                                }),
                           trace.end());
  if (requests.size() < spec.requests) {
    return Invalid(
        "the trace has {} requests from its first of {} blocks or more on; lower requests from {}",
        requests.size(), kLeastFirstBlocks * group, spec.requests);
  }
  // An odd stride scatters the seeds, and repeats none.
  constexpr uint32_t kStride = 2'654'435'761;
  uint32_t latest_seed = static_cast<uint32_t>(spec.seed);
  std::map<std::vector<uint64_t>, uint32_t> seed_of_ids;
  Workload workload;
  for (const TraceRequest& request : requests.first(spec.requests)) {
    Prompt& prompt = workload.emplace_back();
    for (size_t first = 0; first + group <= request.ids.size(); first += group) {
      const auto ids = std::span(request.ids).subspan(first, group);
      const auto seed = seed_of_ids.try_emplace({ids.begin(), ids.end()}, latest_seed += kStride);
      prompt.push_back({seed.first->second, per_segment});
    }
    const Tokens original = spec.trace_block * group;
    const Tokens scaled((request.input - original * prompt.size()) * per_segment.count() /
                        original);
    prompt.push_back({latest_seed += kStride, std::max(scaled, Tokens(1))});
  }
  return workload;
}

Tokens LengthOf(const Prompt& prompt) {
  Tokens length;
  for (const Piece& piece : prompt) length += piece.tokens;
  return length;
}

KeyChain KeysOf(const Prompt& prompt, Tokens per_segment) {
  std::vector<uint32_t> tokens;
  for (const Piece& piece : prompt) tokens.insert(tokens.end(), piece.tokens.count(), piece.seed);
  return HashTokens(tokens, per_segment);
}

Tokens DistinctTokens(const Workload& workload, Tokens per_segment) {
  std::set<std::string> distinct;
  for (const Prompt& prompt : workload) {
    const KeyChain keys = KeysOf(prompt, per_segment);
    for (size_t position = 0; position < keys.size(); ++position)
      distinct.emplace(KeySpan(keys)[position]);
  }
  return per_segment * distinct.size();
}

std::string ToJson(const Workload& workload) {
  std::vector<std::string> prompts;
  for (const Prompt& prompt : workload) {
    std::vector<std::string> pieces;
    for (const Piece& piece : prompt)
      pieces.push_back(fmt::format("[{},{}]", piece.seed, piece.tokens.count()));
    prompts.push_back(fmt::format("[{}]", fmt::join(pieces, ",")));
  }
  return fmt::format("[{}]", fmt::join(prompts, ","));
}

}  // namespace kvtier::bench::gate
