#include "bench/harness/trace_flags.h"

#include <map>

#include "base/limits.h"

namespace kvtier::bench {

void TraceFlags::AddTo(Command& command, Command::Need need) {
  command.Option("TRACE", path, "JSON Lines in Mooncake's format, or - for standard input", need);
  command.Option("--block-tokens", block_tokens, 1, kMaxTokensPerSegment.count(),
                 "Tokens that one of the trace's ids stands for (default: as recorded, or 512)");
  command.Choice("--time-unit", time_unit, {"s", "ms", "us", "ns"}, "The unit of its timestamps");
  command.Option("--requests", requests, 1, UINT32_MAX, "Stop after this many requests");
}

absl::StatusOr<Trace> TraceFlags::Read(TraceFacts& facts) const {
  using namespace std::chrono_literals;  // NOLINT(google-build-using-namespace)
  const std::map<std::string, Duration> units = {{"s", 1s}, {"ms", 1ms}, {"us", 1us}, {"ns", 1ns}};
  return ReadTraceFile(path,
                       {block_tokens == 0 ? std::nullopt : std::optional(Tokens(block_tokens)),
                        requests == 0 ? SIZE_MAX : requests, units.at(time_unit)},
                       &facts);
}

}  // namespace kvtier::bench
