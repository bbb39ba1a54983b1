// What `kvtier-bench gpu` finds.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "kvtier/units.h"

namespace kvtier::bench {

enum class Verdict { kPassed, kFailed, kNotRun };

// One speed, and that of its baseline.
struct Figure {
  std::string measure;  // "restore", "publish", "layered", "tier" or "neighbour".
  std::string engine;   // As --gpu-copy names it.
  std::string path;     // As status names it.
  uint64_t piece_bytes = 0;
  // GB/s, or for the neighbour milliseconds.
  double ours = 0;
  double baseline = 0;
  double ratio = 0;
};

struct PartResult {
  std::string name;
  Verdict verdict = Verdict::kFailed;
  std::string detail;
  double seconds = 0;
  std::vector<Figure> figures;
  std::vector<std::pair<std::string, std::string>> facts;  // Of the machine.
};

// How a part's process tells its result.
std::string ToJson(const PartResult& result);
absl::StatusOr<PartResult> PartResultFromJson(const std::string& text);

// The page, from the results of all parts.
std::string ToText(const std::vector<PartResult>& results);
std::string ToJson(const std::vector<PartResult>& results);
int ExitCodeOf(const std::vector<PartResult>& results);

// The part that describes the machine. It passes if there is a GPU, and checks nothing.
inline constexpr std::string_view kMachinePart = "machine";

}  // namespace kvtier::bench
