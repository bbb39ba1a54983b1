// `kvtier-bench replay`: sends a recorded trace through a real daemon and counts the hits.
#pragma once

#include <string>

#include "base/enum_array.h"
#include "bench/harness/trace.h"

namespace kvtier::bench {

struct ReplayOptions {
  std::string runtime_dir;
  uint64_t bytes_per_token = 0;
  uint64_t block_tokens = kTraceBlock.count();
  uint64_t workers = 1;
  bool settle = false;  // Let writes finish between requests.

  Bytes segment_size() const { return Bytes(bytes_per_token * block_tokens); }
};

struct ReplayReport {
  Tokens hit_tokens() const;
  ReplayReport& operator+=(const ReplayReport& other);

  uint64_t requests = 0;
  Tokens input_tokens;
  PerTier<Tokens> hit_tokens_by_tier;
  Bytes compared;
  uint64_t wrong_segments = 0;
  uint64_t failed_requests = 0;
  std::string first_failure;
  Bytes ssd_written;
  Duration time{};
};

// Sends each request through a running daemon, unpaced: it restores its longest cached prefix,
// compares every byte, and publishes the rest. Shows progress if standard error is a terminal.
absl::StatusOr<ReplayReport> Replay(const Trace& trace, const ReplayOptions& options);

}  // namespace kvtier::bench
