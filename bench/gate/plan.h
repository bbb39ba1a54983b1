// The gate decides whether a candidate daemon may replace the current one, and a plan says what it
// compares; docs/internals/gate.md describes the file.
//
// A cell is one workload on one model. An arm is one way to serve it: with no cache (cold), with no
// SSD tier (disk-off), with the current daemon or with the candidate. A run is one arm serving one
// cell once, and a repeat is one run of each arm.
#pragma once

#include <array>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "base/enum_array.h"
#include "bench/gate/workload.h"

namespace kvtier::bench::gate {

enum class Arm : uint8_t { kCold, kDiskOff, kCurrent, kCandidate };
inline constexpr std::array kArms = {Arm::kCold, Arm::kDiskOff, Arm::kCurrent, Arm::kCandidate};
inline constexpr std::array kArmsWithDaemon = {Arm::kDiskOff, Arm::kCurrent, Arm::kCandidate};

enum class Backend : uint8_t { kModelled, kLlamaCpp, kCpu, kCuda, kMetal };
enum class Restart : uint8_t { kNone, kClean, kCrash };

// The words that a plan uses.
std::string_view Name(Arm arm);
std::string_view Name(Backend backend);
std::string_view Name(Restart restart);
std::string_view Name(Growth growth);
std::string_view Name(Order order);

// With fewer, there is no interval.
inline constexpr uint64_t kLeastRepeats = 3;
inline constexpr uint64_t kMostRepeats = 1000;

struct ArmSpec {
  std::string binary;  // Relative to the plan; empty for the kvtierd beside this program.
  std::vector<std::string> flags;
};

struct Cell {
  uint64_t measured_requests() const { return workload.requests - warmup; }
  // Only a cell that runs a real model can count towards a promotion.
  bool is_modelled() const { return backend == Backend::kModelled; }

  std::string name;
  bool required = true;
  uint64_t repeats = 0;
  Tier expect = Tier::kRam;

  Backend backend = Backend::kModelled;
  std::string model;
  std::string config;              // JSON. With it, a real model gets random weights.
  std::string dtype = "bfloat16";  // For transformers.
  std::string kv_type = "f16";     // For llama.cpp.
  double prefill_us = 25;          // Modelled, for a prompt's first token.
  Tokens segment{256};

  WorkloadSpec workload;
  uint64_t warmup = 0;  // The first requests, which are not timed.
  Tokens output{32};
  uint64_t concurrency = 1;
  Restart restart = Restart::kNone;  // After the warm-up.

  Bytes ram = MiB(256);
  Bytes ssd;              // Zero to derive it from the pressure.
  double pressure = 0.5;  // The workload's distinct KV, as a multiple of the SSD's budget.
};

struct Metric;

struct Plan {
  uint64_t RepeatsOf(const Cell& cell, Arm arm) const;
  void OverrideRepeats(uint64_t repeats);

  std::string name;
  const Metric* primary = nullptr;
  double min_gain = 0.02;
  double confidence = 0.99;
  uint64_t engine_cpus = 1;
  uint64_t cold_repeats = kMostRepeats;
  double good_ttft_ms = 2000;
  double good_tpot_ms = 100;
  EnumArray<Arm, kArms.size(), ArmSpec> arms;
  std::vector<Cell> cells;
};

// Looks at nothing but the text. Errors name `file` and the line.
absl::StatusOr<Plan> ParsePlan(std::string_view text, const std::string& file);

}  // namespace kvtier::bench::gate
