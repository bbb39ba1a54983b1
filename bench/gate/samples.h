// All that a gate observed. The verdict and the report follow from this alone.
//
// The file is JSON Lines: a header, and then for each cell a record and its runs, in the order in
// which they happened. Times are whole microseconds and requests lie in columns, to compress well.
#pragma once

#include <array>
#include <map>
#include <string>
#include <vector>

#include "bench/gate/plan.h"

namespace kvtier::bench::gate {

using TierTokens = std::array<uint64_t, kTiers.size()>;

struct RequestSample {
  uint64_t prompt_tokens = 0;
  uint64_t restored_tokens = 0;
  TierTokens hit_tokens{};
  uint64_t ttft_us = 0;
  uint64_t tpot_us = 0;
  uint64_t prefill_us = 0;
  std::string fault;   // Why the daemon could not be used. A miss or a refusal is no fault.
  std::string output;  // A digest of all that the model produced.
};

// Consecutive requests of the workload, as the engine saw them.
struct Batch {
  uint64_t first = 0;
  std::vector<RequestSample> requests;
  std::vector<uint64_t> decode_us;
  uint64_t wall_us = 0;
  uint64_t cpu_us = 0;
  int64_t device_busy_us = -1;  // Negative if unknown.
};

// What a run's daemons counted, from when each was ready.
struct Counters {
  uint64_t requests = 0;
  TierTokens hit_tokens{};
  uint64_t restored_tokens = 0;
  uint64_t ram_written_bytes = 0;
  uint64_t ssd_read_bytes = 0;
  uint64_t ssd_written_bytes = 0;
  uint64_t ssd_used_bytes = 0;  // At the end.
  uint64_t damaged_segments = 0;
  uint64_t wall_us = 0;
  uint64_t cpu_us = 0;
  uint64_t ssd_busy_us = 0;
  std::map<std::string, uint64_t> phase_us;
};

enum class Trial : uint8_t {
  kTimed,       // Batches: the warm-up, which may be empty, and the timed requests.
  kCorruption,  // The first request, before and after the SSD's data is damaged.
  kFallback,    // The first request before, while and after the daemon is killed.
};
std::string_view Name(Trial trial);

struct Run {
  Trial trial = Trial::kTimed;
  Arm arm = Arm::kCold;
  uint64_t repeat = 0;
  std::vector<Batch> batches;
  Counters daemon;
  std::string error;           // Why it ended early.
  bool daemon_failed = false;  // It ended, or would not start, when it should have served.
};

struct CellRecord {
  // Null unless it has happened. It may have ended early.
  const Run* Find(Trial trial, Arm arm, uint64_t repeat = 0) const;

  std::string name;
  std::string not_run;  // The reason.
  bool in_file = true;  // False if the samples end before it.
  std::string engine;
  std::string workload_sha256;
  std::string model_sha256;  // Of a real model's weights and of the tokens that it was given.
  uint64_t distinct_kv_bytes = 0;
  uint64_t ssd_bytes = 0;
  std::vector<Run> runs;
};

struct Header {
  std::string plan_file;  // Without its directory.
  std::string plan_text;
  uint64_t repeats = 0;  // Overrides the plan's, unless zero.
  std::string started;
  std::string machine;
  std::string gate_sha256;
  std::map<std::string, std::string> binary_sha256;  // By arm.
};

struct Samples {
  Header header;
  Plan plan;
  std::vector<CellRecord> cells;  // One for each of the plan's.
  std::string sha256;             // Of the file.
};

// Each gives one line of the file.
std::string ToLine(const Header& header);
std::string ToLine(const CellRecord& cell);  // Without its runs.
std::string ToLine(const Run& run);

// Cells that the text does not reach are marked as not run.
absl::StatusOr<Samples> ParseSamples(std::string_view text);
absl::StatusOr<Batch> ParseBatch(std::string_view text);

inline uint64_t Microseconds(Duration time) {
  return std::chrono::round<std::chrono::microseconds>(time).count();
}

std::string HexSha256(std::string_view bytes);

}  // namespace kvtier::bench::gate
