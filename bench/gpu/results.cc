#include "bench/gpu/results.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/command_line.h"
#include "base/errors.h"
#include "base/size_text.h"

namespace kvtier::bench {

using Json = nlohmann::json;

NLOHMANN_JSON_SERIALIZE_ENUM(Verdict, {{Verdict::kFailed, "failed"},
                                       {Verdict::kPassed, "passed"},
                                       {Verdict::kNotRun, "not run"}})
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Figure, measure, engine, path, piece_bytes, ours, baseline,
                                   ratio)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(PartResult, name, verdict, detail, seconds, figures, facts)

namespace {

constexpr double kLeastShareOfBus = 0.9;
constexpr double kMostSlowdown = 1.05;

std::string Dump(const Json& json) {
  return json.dump(2, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace) + "\n";
}

// Nothing for a figure that has no target.
std::optional<bool> MeetsTarget(const Figure& figure) {
  if (figure.measure == "neighbour") return figure.ratio <= kMostSlowdown;
  if (figure.measure == "restore" || figure.measure == "publish")
    return figure.ratio >= kLeastShareOfBus;
  return std::nullopt;
}

struct Totals {
  explicit Totals(const std::vector<PartResult>& results) {
    for (const PartResult& result : results) {
      for (const auto& [name, value] : result.facts)
        is_stand_in = is_stand_in || value.starts_with("test device");
      figures.insert(figures.end(), result.figures.begin(), result.figures.end());
      seconds += result.seconds;
      failed += result.verdict == Verdict::kFailed;
      if (result.name == kMachinePart) continue;
      passed += result.verdict == Verdict::kPassed;
      not_run += result.verdict == Verdict::kNotRun;
    }
  }

  std::string_view verdict() const {
    return failed > 0 ? "failed" : passed > 0 ? "passed" : "no verdict";
  }

  int passed = 0;
  int failed = 0;
  int not_run = 0;
  double seconds = 0;
  bool is_stand_in = false;
  std::vector<Figure> figures;
};

// A row for each engine and a column for each piece size.
std::string TableOf(std::string_view measure, std::string_view title,
                    const std::vector<Figure>& figures) {
  std::vector<uint64_t> pieces;
  std::vector<std::string> engines;
  for (const Figure& figure : figures) {
    if (figure.measure != measure) continue;
    if (std::ranges::count(pieces, figure.piece_bytes) == 0) pieces.push_back(figure.piece_bytes);
    if (std::ranges::count(engines, figure.engine) == 0) engines.push_back(figure.engine);
  }
  if (engines.empty()) return "";
  std::vector<std::string> lines = {fmt::format("  {:<10}", "pieces of")};
  for (const uint64_t piece : pieces) lines[0] += fmt::format("{:<21}", FormatSize(Bytes(piece)));
  for (const std::string& engine : engines) {
    std::string ratios = fmt::format("  {:<10}", engine);
    std::string paths = fmt::format("  {:<10}", "  took");
    for (const Figure& figure : figures) {
      if (figure.measure != measure || figure.engine != engine) continue;
      ratios +=
          fmt::format("{:<21}", fmt::format("{:.3f} ({:.1f}){}", figure.ratio, figure.ours,
                                            MeetsTarget(figure).value_or(true) ? "" : " missed"));
      paths += fmt::format("{:<21}", figure.path == "direct" ? "dma" : figure.path);
    }
    lines.push_back(ratios);
    if (engine == "auto") lines.push_back(paths);
  }
  std::string text = fmt::format("\n{}\n", title);
  for (const std::string& line : lines)
    text += line.substr(0, line.find_last_not_of(' ') + 1) + "\n";
  return text;
}

std::string SpeedsOf(const Totals& totals) {
  if (totals.figures.empty()) return "";
  const auto table = [&](std::string_view measure, const std::string& title) {
    return TableOf(measure, title, totals.figures);
  };
  const std::string target = fmt::format("; the target is {} or more", kLeastShareOfBus);
  int targets = 0;
  int missed = 0;
  for (const Figure& figure : totals.figures) {
    if (figure.engine != "auto") continue;
    targets += MeetsTarget(figure).has_value();
    missed += !MeetsTarget(figure).value_or(true);
  }
  return table("restore", "RAM to the GPU, over one large pinned copy (and in GB/s)" + target) +
         table("publish", "The GPU to RAM, likewise" + target) +
         table("layered", "RAM to the GPU layer by layer, likewise") +
         table("tier", "From the GPU tier, likewise") +
         table("neighbour", fmt::format("The p99 of a modelled decode step during restores, over "
                                        "that without (and in ms); the target is {} or less",
                                        kMostSlowdown)) +
         (totals.is_stand_in
              ? "\nThis is a stand-in for the driver, not a GPU: these speeds mean nothing.\n"
              : fmt::format("\nThe default engine, auto, missed {} of the {} targets measured.\n",
                            missed, targets));
}

}  // namespace

std::string ToJson(const PartResult& result) { return Dump(result); }

absl::StatusOr<PartResult> PartResultFromJson(const std::string& text) {
  try {
    return Json::parse(text).get<PartResult>();
  } catch (const Json::exception& error) {
    return Invalid("not a part's result: {}", error.what());
  }
}

std::string ToText(const std::vector<PartResult>& results) {
  const Totals totals(results);
  std::string text;
  for (const PartResult& result : results) {
    for (const auto& [name, value] : result.facts)
      text += fmt::format("{:<10}{}\n", name + ":", value);
  }
  text += "\n";
  for (const PartResult& result : results) {
    if (result.name == kMachinePart && result.verdict == Verdict::kPassed) continue;
    text += fmt::format(
        "{:<9}{:<22}{:>5.1f} s  {}\n",
        result.verdict == Verdict::kFailed ? "FAILED" : Json(result.verdict).get<std::string>(),
        result.name, result.seconds, result.detail);
  }
  return text + SpeedsOf(totals) +
         fmt::format("\nResult: {}. In {:.0f} s, {} parts passed, {} failed and {} did not run.\n",
                     totals.verdict(), totals.seconds, totals.passed, totals.failed,
                     totals.not_run);
}

std::string ToJson(const std::vector<PartResult>& results) {
  const Totals totals(results);
  Json json = {{"verdict", totals.verdict()},
               {"stand_in", totals.is_stand_in},
               {"machine", Json::object()},
               {"figures", Json::array()}};
  for (const PartResult& result : results) {
    for (const auto& [name, value] : result.facts) json["machine"][name] = value;
    json["parts"][result.name] = {
        {"verdict", result.verdict}, {"detail", result.detail}, {"seconds", result.seconds}};
  }
  for (const Figure& figure : totals.figures) {
    Json& added = json["figures"].emplace_back(figure);
    if (const std::optional<bool> met = MeetsTarget(figure)) added["meets_target"] = *met;
  }
  return Dump(json);
}

int ExitCodeOf(const std::vector<PartResult>& results) {
  const Totals totals(results);
  return totals.failed > 0 ? kExitFailure : totals.passed > 0 ? kExitSuccess : kExitNoData;
}

}  // namespace kvtier::bench
