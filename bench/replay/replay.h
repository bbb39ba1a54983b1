// `kvtier-bench replay`: sends a recorded trace through a real daemon and counts the hits.
#pragma once

#include <string>

#include "bench/harness/trace.h"

namespace kvtier::bench {

struct ReplayOptions {
  std::string runtime_dir;
  uint64_t bytes_per_token = 0;
  uint64_t block_tokens = kTraceBlock.count();
  uint64_t workers = 1;
  bool settle = false;  // Let writes finish between requests.
  bool json = false;

  Bytes segment_size() const { return Bytes(bytes_per_token * block_tokens); }
};

struct ReplayReport {
  ReplayReport& operator+=(const ReplayReport& other);

  uint64_t requests = 0;
  Tokens input_tokens;
  HitTokens hits;
  Bytes compared;
  uint64_t wrong_segments = 0;
  uint64_t failed_requests = 0;
  std::string first_failure;
  Bytes ssd_written;
  Duration time{};
};

std::string ToText(const ReplayReport& report);
std::string ToJson(const ReplayReport& report);
absl::StatusOr<ReplayReport> ReplayReportFromJson(const std::string& text);

}  // namespace kvtier::bench
