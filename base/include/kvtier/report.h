#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "kvtier/units.h"

namespace kvtier {

// What a worker expects of a conversation. The policy learns how far to trust it.
enum class Hint : uint8_t {
  kNone,
  kReturnsSoon,  // Such as an agent that waits for a tool.
  kEnded,
};

// What only the worker knows about one request. Leave out what was not measured.
struct RequestReport {
  std::optional<Duration> ttft;         // The time to first token.
  std::optional<Duration> tpot;         // The mean time per output token after the first.
  std::vector<Duration> decode_events;  // Each decode step's time.
  Tokens output_tokens;
  std::optional<Duration> prefill_time;
  Tokens prefill_tokens;
  Tokens prefill_start;  // How many tokens the engine had when the prefill began.
  // The worker's own time in moving KV out of and into the engine.
  std::optional<Duration> export_time;
  std::optional<Duration> import_time;
  // The last key of the request's prompt. With it, `output_tokens` and `hint` help the policy to
  // predict whether the conversation will go on.
  std::string last_key;
  Hint hint = Hint::kNone;
};

}  // namespace kvtier
