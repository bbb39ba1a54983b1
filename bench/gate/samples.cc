#include "bench/gate/samples.h"

#include <fmt/format.h>

#include <nlohmann/json.hpp>
#include <sstream>

#include "base/errors.h"
#include "base/sha256.h"
#include "base/text.h"

namespace kvtier::bench::gate {

using nlohmann::json;

// The conversions from JSON throw for a field that is missing, of another type or unknown.
template <typename Enum>
static Enum Named(const json& name, Enum last) {
  for (size_t i = 0; i <= Index(last); ++i) {
    if (name.get<std::string>() == Name(static_cast<Enum>(i))) return static_cast<Enum>(i);
  }
  throw std::invalid_argument(name.dump() + " is unknown");
}

static void ForEachColumn(const auto& visit) {
  visit("prompt_tokens", &RequestSample::prompt_tokens);
  visit("restored_tokens", &RequestSample::restored_tokens);
  visit("hit_tokens", &RequestSample::hit_tokens);
  visit("ttft_us", &RequestSample::ttft_us);
  visit("tpot_us", &RequestSample::tpot_us);
  visit("prefill_us", &RequestSample::prefill_us);
  visit("fault", &RequestSample::fault);
  visit("output", &RequestSample::output);
}

// NOLINTBEGIN(readability-identifier-naming): the library looks for these names.
void to_json(json& out, Arm arm) { out = Name(arm); }
void to_json(json& out, Trial trial) { out = Name(trial); }
void from_json(const json& in, Arm& arm) { arm = Named(in, Arm::kCandidate); }
void from_json(const json& in, Trial& trial) { trial = Named(in, Trial::kFallback); }

void to_json(json& out, const Batch& batch) {
  out = {{"first", batch.first},
         {"decode_us", batch.decode_us},
         {"wall_us", batch.wall_us},
         {"cpu_us", batch.cpu_us},
         {"device_busy_us", batch.device_busy_us}};
  ForEachColumn([&](const char* name, auto member) {
    json& column = out[name] = json::array();
    for (const RequestSample& request : batch.requests) column.push_back(request.*member);
  });
}

void from_json(const json& in, Batch& batch) {
  in.at("first").get_to(batch.first);
  in.at("decode_us").get_to(batch.decode_us);
  in.at("wall_us").get_to(batch.wall_us);
  in.at("cpu_us").get_to(batch.cpu_us);
  in.at("device_busy_us").get_to(batch.device_busy_us);
  batch.requests.resize(in.at("output").size());
  ForEachColumn([&](const char* name, auto member) {
    for (size_t i = 0; i < batch.requests.size(); ++i)
      in.at(name).at(i).get_to(batch.requests[i].*member);
  });
}
// NOLINTEND(readability-identifier-naming)

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Counters, requests, hit_tokens, restored_tokens,
                                   ram_written_bytes, ssd_read_bytes, ssd_written_bytes,
                                   ssd_used_bytes, damaged_segments, wall_us, cpu_us, ssd_busy_us,
                                   phase_us)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Run, trial, arm, repeat, batches, daemon, error, daemon_failed)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(CellRecord, name, not_run, engine, workload_sha256, model_sha256,
                                   distinct_kv_bytes, ssd_bytes)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Header, plan_file, plan_text, repeats, started, machine,
                                   gate_sha256, binary_sha256)

namespace {

constexpr int kFormat = 1;

absl::Status AddHeader(const json& line, Samples& samples) {
  if (!line.contains("format") || line["format"] != kFormat)
    return Invalid("these are not a gate's samples of format {}", kFormat);
  line.at("header").get_to(samples.header);
  KVTIER_ASSIGN_OR_RETURN(samples.plan,
                          ParsePlan(samples.header.plan_text, samples.header.plan_file));
  if (samples.header.repeats > kMostRepeats) return Invalid("there are too many repeats");
  if (samples.header.repeats > 0) samples.plan.OverrideRepeats(samples.header.repeats);
  return absl::OkStatus();
}

absl::Status AddCell(const json& in, Samples& samples) {
  const size_t index = samples.cells.size();
  const CellRecord& cell = samples.cells.emplace_back(in.get<CellRecord>());
  if (index < samples.plan.cells.size() && cell.name == samples.plan.cells[index].name)
    return absl::OkStatus();
  return Invalid("{} is not the plan's next cell", Quoted(cell.name));
}

absl::Status AddRun(Run run, Samples& samples) {
  if (samples.cells.empty()) return Invalid("a run comes before any cell");
  CellRecord& cell = samples.cells.back();
  if (cell.Find(run.trial, run.arm, run.repeat) != nullptr) return Invalid("the run comes twice");
  cell.runs.push_back(std::move(run));
  return absl::OkStatus();
}

absl::Status AddLine(const std::string& text, Samples& samples) {
  try {
    const json line = json::parse(text);
    if (samples.plan.cells.empty()) return AddHeader(line, samples);
    return line.contains("cell") ? AddCell(line["cell"], samples) : AddRun(line.at("run"), samples);
  } catch (const std::exception& error) {
    return Invalid("{}", Quoted(error.what()));
  }
}

// Another program's message may not be UTF-8.
std::string LineOf(const json& value) {
  return value.dump(-1, ' ', false, json::error_handler_t::replace) + "\n";
}

}  // namespace

std::string_view Name(Trial trial) { return NameFrom(trial, {"timed", "corruption", "fallback"}); }

const Run* CellRecord::Find(Trial trial, Arm arm, uint64_t repeat) const {
  for (const Run& run : runs) {
    if (run.trial == trial && run.arm == arm && run.repeat == repeat) return &run;
  }
  return nullptr;
}

std::string ToLine(const Header& header) {
  return LineOf({{"format", kFormat}, {"header", header}});
}
std::string ToLine(const CellRecord& cell) { return LineOf({{"cell", cell}}); }
std::string ToLine(const Run& run) { return LineOf({{"run", run}}); }

absl::StatusOr<Samples> ParseSamples(std::string_view text) {
  Samples samples{.sha256 = HexSha256(text)};
  std::istringstream lines{std::string(text)};
  size_t number = 0;
  for (std::string line; std::getline(lines, line);) {
    ++number;
    if (line.find_first_not_of(" \t\r") == std::string::npos) continue;
    KVTIER_RETURN_IF_ERROR(Within(fmt::format("line {}", number), AddLine(line, samples)));
  }
  if (samples.plan.cells.empty()) return Invalid("it is empty");
  while (samples.cells.size() < samples.plan.cells.size()) {
    samples.cells.push_back({.name = samples.plan.cells[samples.cells.size()].name,
                             .not_run = "the gate stopped before it",
                             .in_file = false});
  }
  return samples;
}

absl::StatusOr<Batch> ParseBatch(std::string_view text) {
  try {
    return json::parse(text).get<Batch>();
  } catch (const json::exception& error) {
    return Invalid("{}", error.what());
  }
}

std::string HexSha256(std::string_view bytes) {
  return fmt::format("{:02x}", fmt::join(Sha256(bytes), ""));
}

}  // namespace kvtier::bench::gate
