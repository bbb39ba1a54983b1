// Request traces: JSON Lines in Mooncake's format; see docs/reference/benchmarks.md.
#pragma once

#include <cstdint>
#include <iosfwd>
#include <map>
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
  uint32_t model = 0;  // Of a generated workload.
  Tokens output;       // Zero if the trace does not say.

  bool operator==(const TraceRequest&) const = default;
};

using Trace = std::vector<TraceRequest>;

struct TraceOptions {
  Tokens block = kTraceBlock;
  size_t most_requests = SIZE_MAX;
  Duration time_unit = std::chrono::milliseconds(1);
};

// An error names the line and the cause.
absl::StatusOr<Trace> ReadTrace(std::istream& in, const TraceOptions& options);
// "-" is standard input.
absl::StatusOr<Trace> ReadTraceFile(const std::string& path, const TraceOptions& options);
void WriteTrace(const Trace& trace, std::ostream& out);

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
