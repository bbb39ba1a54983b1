// Request traces: JSON Lines in Mooncake's format; see docs/reference/benchmarks.md.
#pragma once

#include <cstdint>
#include <iosfwd>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "base/enum_array.h"
#include "kvtier/keys.h"

namespace kvtier::bench {

inline constexpr Tokens kTraceBlock{512};

struct TraceRequest {
  Tokens input;
  // One for each whole block. A partial last block is not cached, so it is left out.
  std::vector<uint64_t> ids;
  Duration time{};     // Since the first request. It never goes back.
  uint32_t model = 0;  // Numbers the models from zero.
  Tokens output;       // Zero if the trace does not say.

  bool operator==(const TraceRequest&) const = default;
};

using Trace = std::vector<TraceRequest>;

// Each is zero while it is unknown.
struct ModelCosts {
  Bytes per_token;
  Duration prefill_per_token{};  // For a prompt's first token; later ones cost more.
  Duration prefill_at_32k{};     // For token 32,768.

  bool operator==(const ModelCosts&) const = default;
};

// What the fields that `kvtier record` adds say of a trace as a whole.
struct TraceFacts {
  Tokens block = kTraceBlock;
  std::vector<ModelCosts> models;  // By TraceRequest::model. The last line that has a cost counts.
};

struct TraceOptions {
  std::optional<Tokens> block;  // By default the trace's own, or else kTraceBlock.
  size_t most_requests = SIZE_MAX;
  Duration time_unit = std::chrono::milliseconds(1);
};

// An error names the line and the cause.
absl::StatusOr<Trace> ReadTrace(std::istream& in, const TraceOptions& options,
                                TraceFacts* facts = nullptr);
// "-" is standard input.
absl::StatusOr<Trace> ReadTraceFile(const std::string& path, const TraceOptions& options,
                                    TraceFacts* facts = nullptr);
void WriteTrace(const Trace& trace, std::ostream& out);

// The tokens after the last whole block.
inline Tokens TailOf(const TraceRequest& request, Tokens block) {
  return request.input - block * request.ids.size();
}

// Each key covers all the ids before it too, since in some traces an id stands for its block alone.
KeyChain KeysOf(const TraceRequest& request);

// The tokens that a trace's requests have restored.
struct HitTokens : PerTier<Tokens> {
  // Counts the first `restored` positions of the hit.
  void Add(const Hit& hit, uint32_t restored, Tokens block);
  Tokens total() const;
  std::map<std::string, uint64_t> ByTierName() const;
};

}  // namespace kvtier::bench
