// `kvtier-bench speed`: times kvtier against what the machine can do at best, such as a plain copy
// or a direct read. Each result is a ratio of two rates that were measured side by side.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "bench/harness/temp_dir.h"
#include "bench/speed/pairs.h"

namespace kvtier::bench {

inline constexpr std::string_view kRamRestore = "ram_restore_vs_best_copy";
inline constexpr std::string_view kPublish = "publish_vs_best_copy";
inline constexpr std::string_view kSsdRestore = "ssd_restore_vs_direct_read";
inline constexpr std::string_view kSsdPersist = "ssd_persist_vs_direct_write";
inline constexpr std::string_view kProbe = "probe_vs_empty_rpc";
inline constexpr std::string_view kWarmUnderWrites = "warm_p99_under_writes_vs_control";
inline constexpr std::string_view kManyWorkers = "many_workers_vs_one";
inline constexpr std::string_view kBesideFlood = "p99_beside_flood_vs_alone";  // Only when named.
inline constexpr std::string_view kTelemetry = "telemetry_share_of_restore";

inline constexpr Bytes kLargestSpeedSegment = MiB(32);

struct SpeedOptions {
  bool Wants(std::string_view host_ratio) const {
    return only.empty() || only == "host" || only == host_ratio;
  }

  std::string dir;  // On the disk to measure; empty for TempDir's default.
  Bytes prefix = GiB(1);
  uint64_t pairs = 9;
  std::string only;  // "host", "gpu", a host ratio, or empty for all that can run.
  // On a GPU: the most bytes that each modelled decode step reads while restores run beside it.
  Bytes weights = GiB(4);
  uint64_t steps = 300;  // The fewest decode steps, warm hits or probes that give one figure.
  bool json = false;
};

struct SpeedReport {
  absl::Status Add(Comparison row, Measurement ours, Measurement baseline) {
    return Compare(comparisons.emplace_back(std::move(row)), pairs, ours, baseline);
  }

  Bytes prefix;
  size_t pairs = 0;
  std::vector<Comparison> comparisons;
  std::string gpu;
  std::string not_measured;  // Which ratios could not be measured, and why.
};

std::string ToText(const SpeedReport& report);
std::string ToJson(const SpeedReport& report);

// Each starts daemons of its own, acts as their worker, and adds its comparisons to `report`.
// docs/reference/benchmarks.md gives the method.
absl::Status MeasureHostSpeed(const TempDir& parent, const SpeedOptions& options,
                              SpeedReport& report);
absl::Status MeasureProbeSpeed(const TempDir& parent, const SpeedOptions& options,
                               SpeedReport& report);
absl::Status MeasureManyWorkers(const TempDir& parent, const SpeedOptions& options,
                                SpeedReport& report);
absl::Status MeasureFlood(const TempDir& parent, const SpeedOptions& options, SpeedReport& report);
absl::Status MeasureGpuSpeed(const TempDir& dir, const SpeedOptions& options, SpeedReport& report);

// The baseline for the SSD tier: O_DIRECT through io_uring from the start of a file, in calls of
// 1 MiB at depth 32. It shares no code with the daemon. A write overwrites the file in place, or
// creates it, and syncs once at the end. With `spread_over`, the calls start evenly over that time.
absl::Status TransferDirectly(const std::string& path, std::span<std::byte> memory, bool write,
                              Duration spread_over = {});

}  // namespace kvtier::bench
