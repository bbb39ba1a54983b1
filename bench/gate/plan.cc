#include "bench/gate/plan.h"

#include <fmt/format.h>
#include <toml++/toml.h>

#include <algorithm>
#include <set>
#include <sstream>

#include "absl/strings/ascii.h"
#include "absl/strings/str_replace.h"
#include "base/errors.h"
#include "base/limits.h"
#include "base/size_text.h"
#include "base/text.h"
#include "bench/gate/geometry.h"
#include "bench/gate/metrics.h"

namespace kvtier::bench::gate {
namespace {

constexpr uint64_t kMostTokens = 1 << 21;
constexpr uint64_t kMostConcurrency = 256;
constexpr uint64_t kMostDecodeEvents = 100'000'000;

// Keeps the first complaint, so that reading can go on without a check after every value.
struct Complaints {
  void Add(const toml::node& where, const std::string& what) {
    if (first.ok())
      first = Invalid("{}:{}: {}", file, std::max(where.source().begin.line, 1U), what);
  }

  std::string file;
  absl::Status first;
};

// Reads a table's values into targets, which keep theirs where the table is silent.
class Reader {
 public:
  Reader(const toml::table& table, Complaints& complaints, Reader* defaults = nullptr)
      : table_(table), complaints_(complaints), defaults_(defaults) {}

  const toml::node* Find(const std::string& key) {
    known_.insert(key);
    const toml::node* inherited = defaults_ == nullptr ? nullptr : defaults_->Find(key);
    return table_.contains(key) ? table_.get(key) : inherited;
  }

  void Complain(const std::string& key, const std::string& what) {
    const toml::node* node = Find(key);
    complaints_.Add(node == nullptr ? table_ : *node, key + " " + what);
  }

  void Require(const std::string& key) {
    if (Find(key) == nullptr) Complain(key, "is missing");
  }

  void Text(const std::string& key, std::string& target) {
    if (!Value(key, target, "text in quotes")) return;
    if (target.empty() || std::ranges::any_of(target, absl::ascii_iscntrl))
      Complain(key, "must be one line of text, not " + Quoted(target));
  }

  void Switch(const std::string& key, bool& target) { Value(key, target, "true or false"); }

  template <typename Number>
  void Within(const std::string& key, Number& target, std::type_identity_t<Number> least,
              std::type_identity_t<Number> most) {
    const std::string wanted = fmt::format("a {}number from {} to {}",
                                           std::is_integral_v<Number> ? "whole " : "", least, most);
    Number value{};
    if (!Value(key, value, wanted)) return;
    if (value >= least && value <= most) {
      target = value;
    } else {
      Complain(key, fmt::format("is {}; it must be {}", value, wanted));
    }
  }

  void Count(const std::string& key, Tokens& target, uint64_t least, uint64_t most) {
    uint64_t count = target.count();
    Within(key, count, least, most);
    target = Tokens(count);
  }

  void Size(const std::string& key, Bytes& target, Bytes least) {
    std::string text;
    if (!Value(key, text, "a size in quotes, like \"256MiB\"")) return;
    const absl::StatusOr<Bytes> size = ParseSize(text);
    if (!size.ok()) return Complain(key, fmt::format("is no size: {}", Message(size.status())));
    if (*size < least) Complain(key, "must be at least " + FormatSize(least));
    target = *size;
  }

  // The index of the value among `names`.
  std::optional<size_t> OneOf(const std::string& key, const std::vector<std::string_view>& names) {
    std::string text;
    if (!Value(key, text, "text in quotes")) return std::nullopt;
    const auto found = std::ranges::find(names, text);
    if (found != names.end()) return found - names.begin();
    Complain(key, fmt::format("is {}; it must be one of {}", Quoted(text), fmt::join(names, ", ")));
    return std::nullopt;
  }

  template <typename Enum>
  void Choice(const std::string& key, Enum& target, Enum last) {
    std::vector<std::string_view> names;
    for (size_t i = 0; i <= Index(last); ++i) names.push_back(Name(static_cast<Enum>(i)));
    target = static_cast<Enum>(OneOf(key, names).value_or(Index(target)));
  }

  // An empty one if there is none.
  const toml::table& Table(const std::string& key) {
    static const toml::table kEmpty;
    const toml::node* node = Find(key);
    if (node != nullptr && !node->is_table()) Complain(key, "must be a table");
    return node != nullptr && node->is_table() ? *node->as_table() : kEmpty;
  }

  void RefuseOtherKeys() {
    for (const auto& [key, node] : table_) {
      if (known_.contains(std::string(key.str()))) continue;
      complaints_.Add(node, fmt::format("{} has no meaning here; the keys are {}",
                                        Quoted(key.str()), fmt::join(known_, ", ")));
    }
  }

 private:
  template <typename Type>
  bool Value(const std::string& key, Type& target, const std::string& wanted) {
    const toml::node* node = Find(key);
    if (node == nullptr) return false;
    // toml++ would convert between numbers and booleans.
    const std::optional<Type> value =
        node->is_boolean() == std::is_same_v<Type, bool> ? node->value<Type>() : std::nullopt;
    if (value) {
      target = *value;
    } else {
      Complain(key, "must be " + wanted);
    }
    return value.has_value();
  }

  const toml::table& table_;
  Complaints& complaints_;
  Reader* defaults_;
  std::set<std::string> known_;
};

ArmSpec ReadArm(const toml::table& table, Complaints& complaints) {
  static const std::set<std::string> kMatched = {"config",      "metrics", "ram",
                                                 "runtime-dir", "ssd",     "ssd-dir"};
  ArmSpec arm;
  Reader reader(table, complaints);
  reader.Text("binary", arm.binary);
  for (const auto& [key, node] : reader.Table("settings")) {
    const std::string flag = absl::StrReplaceAll(std::string(key.str()), {{"_", "-"}});
    std::string value = node.value_or("");
    if (node.is_integer()) value = std::to_string(node.as_integer()->get());
    if (node.is_boolean()) value = node.as_boolean()->get() ? "on" : "off";
    if (kMatched.contains(flag)) {
      complaints.Add(node, fmt::format("an arm cannot set {}: the gate gives all arms the same "
                                       "places, and a cell sets their sizes",
                                       key.str()));
    } else if (value.empty()) {
      complaints.Add(node, Quoted(key.str()) + " must be text, a whole number, true or false");
    }
    arm.flags.push_back(fmt::format("--{}={}", flag, value));
  }
  reader.RefuseOtherKeys();
  return arm;
}

void ReadArms(const toml::table& table, Complaints& complaints, Plan& plan) {
  Reader arms(table, complaints);
  for (const Arm arm : {Arm::kCurrent, Arm::kCandidate, Arm::kDiskOff}) {
    const std::string key(Name(arm));
    if (arm != Arm::kDiskOff) arms.Require(key);
    plan.arms[arm] =
        arms.Find(key) == nullptr ? plan.arms[Arm::kCurrent] : ReadArm(arms.Table(key), complaints);
  }
  Reader cold(arms.Table("cold"), complaints);
  cold.Within("repeats", plan.cold_repeats, 1, kMostRepeats);
  cold.RefuseOtherKeys();
  arms.RefuseOtherKeys();
}

void ReadPrimary(Reader& reader, Plan& plan) {
  std::vector<std::string_view> names;
  const toml::node* given = reader.Find("primary");
  for (const Metric& metric : Metrics()) {
    if (metric.better != Better::kNeither) names.push_back(metric.name);
    if (given != nullptr && given->value_or("") == metric.name) plan.primary = &metric;
  }
  reader.Require("primary");
  if (plan.primary != nullptr && plan.primary->better == Better::kNeither) {
    reader.Complain("primary", fmt::format("is {}, but a footprint or a count cannot promote; "
                                           "choose one of {}",
                                           plan.primary->name, fmt::join(names, ", ")));
  }
  reader.OneOf("primary", names);
}

void ReadModel(Reader& reader, Cell& cell) {
  reader.Choice("backend", cell.backend, Backend::kMetal);
  reader.Require("model");
  reader.Text("model", cell.model);
  reader.Count("segment_tokens", cell.segment, 16, 4096);
  if (cell.is_modelled()) {
    std::vector<std::string_view> models;
    for (const Geometry& geometry : Geometries()) models.push_back(geometry.model);
    reader.OneOf("model", models);
    reader.Within("prefill_us", cell.prefill_us, 0.1, 1e5);
    return;
  }
  if (cell.backend == Backend::kLlamaCpp) {
    const std::vector<std::string_view> types = {"f16", "q8_0", "q4_0"};
    cell.kv_type = types[reader.OneOf("kv_type", types).value_or(0)];
    return;
  }
  const std::vector<std::string_view> dtypes = {"bfloat16", "float16", "float32"};
  cell.dtype = dtypes[reader.OneOf("dtype", dtypes).value_or(0)];
  if (const toml::table& config = reader.Table("config"); !config.empty()) {
    if (!config["model_type"].is_string()) reader.Complain("config", "needs a model_type");
    std::ostringstream json;
    json << toml::json_formatter(config);
    cell.config = json.str();
  }
}

void ReadPrompts(Reader& reader, WorkloadSpec& workload) {
  reader.Text("trace", workload.trace);
  if (!workload.trace.empty()) {
    reader.Count("trace_block_tokens", workload.trace_block, 1, kMaxTokensPerSegment.count());
    reader.Within("trace_blocks_per_segment", workload.blocks_per_segment, 1, 1024);
    return;
  }
  reader.Count("prefix_tokens", workload.prefix, 1, kMostTokens);
  reader.Count("suffix_tokens", workload.suffix, 1, kMostTokens / kMostTurns);
  reader.Choice("growth", workload.growth, Growth::kBranches);
  reader.Choice("order", workload.order, Order::kCycle);
  reader.Within("repetition", workload.repetition, 0, 1);
}

void ReadLoad(Reader& reader, Cell& cell) {
  WorkloadSpec& workload = cell.workload;
  ReadPrompts(reader, workload);
  reader.Count("output_tokens", cell.output, 2, kMaxDecodeEventsPerReport);
  reader.Within("requests", workload.requests, 2, 100'000);
  reader.Within("warmup_requests", cell.warmup, 0, workload.requests - 1);
  reader.Within("concurrency", cell.concurrency, 1, kMostConcurrency);
  reader.Choice("restart", cell.restart, Restart::kCrash);
  reader.Size("ram", cell.ram, MiB(1));
  reader.Size("ssd", cell.ssd, MiB(8));
  reader.Within("pressure", cell.pressure, 0.01, 1000);
}

// Refuses a cell that could never give what the verdict needs of it.
void CheckCell(Reader& reader, const Cell& cell, const Metric* primary) {
  const uint64_t measured = cell.measured_requests();
  const uint64_t events = measured * (cell.output.count() - 1);
  if (reader.Find("ssd") != nullptr && reader.Find("pressure") != nullptr)
    reader.Complain("pressure", "sizes the SSD, and so does ssd; keep one of them");
  if (cell.workload.trace.empty() && cell.workload.prefix < cell.segment) {
    reader.Complain("prefix_tokens",
                    fmt::format("must be at least one segment of {} tokens", cell.segment.count()));
  }
  if (cell.workload.repetition == 0)
    reader.Complain("repetition", "must be above 0, or no tier can serve");
  if (cell.restart != Restart::kNone && cell.warmup == 0)
    reader.Complain("restart", "comes after the warm-up; set warmup_requests");
  if (cell.concurrency > measured)
    reader.Complain("concurrency", fmt::format("is more than the {} timed requests", measured));
  if (primary != nullptr && !primary->of_decode_events && measured < primary->least_samples) {
    reader.Complain("requests", fmt::format("leaves {} to time, but {} needs {}", measured,
                                            primary->name, primary->least_samples));
  }
  if (events < DecodeP99().least_samples || events > kMostDecodeEvents) {
    reader.Complain("output_tokens",
                    fmt::format("and requests give {} decode events a run; a p99 needs {} to {}",
                                events, DecodeP99().least_samples, kMostDecodeEvents));
  }
}

void ReadCells(Reader& top, Complaints& complaints, Plan& plan) {
  Cell base{.repeats = 8};
  top.Within("repeats", base.repeats, kLeastRepeats, kMostRepeats);
  top.Within("seed", base.workload.seed, 0, INT64_MAX);
  Reader defaults(top.Table("defaults"), complaints);
  const toml::node* cells = top.Find("cells");
  if (cells == nullptr || !cells->is_array_of_tables())
    return top.Complain("cells", "must be given, each under [[cells]]");
  std::set<std::string> names;
  for (const toml::node& table : *cells->as_array()) {
    Reader reader(*table.as_table(), complaints, &defaults);
    Cell& cell = plan.cells.emplace_back(base);
    reader.Text("name", cell.name);
    reader.Switch("required", cell.required);
    reader.Within("repeats", cell.repeats, kLeastRepeats, kMostRepeats);
    // Only loads into device regions fill the GPU tier, and no backend has those.
    cell.expect = reader.OneOf("expect", {"ram", "ssd"}) == 1 ? Tier::kSsd : Tier::kRam;
    ReadModel(reader, cell);
    ReadLoad(reader, cell);
    reader.RefuseOtherKeys();
    reader.Require("name");
    reader.Require("expect");
    if (!names.insert(cell.name).second) reader.Complain("name", Quoted(cell.name) + " is taken");
    CheckCell(reader, cell, plan.primary);
  }
  defaults.RefuseOtherKeys();
}

}  // namespace

std::string_view Name(Arm arm) {
  return NameFrom(arm, {"cold", "disk-off", "current", "candidate"});
}
std::string_view Name(Backend backend) {
  return NameFrom(backend, {"modelled", "llama.cpp", "cpu", "cuda", "metal"});
}
std::string_view Name(Restart restart) { return NameFrom(restart, {"none", "clean", "crash"}); }
std::string_view Name(Growth growth) { return NameFrom(growth, {"fixed", "turns", "branches"}); }
std::string_view Name(Order order) { return NameFrom(order, {"random", "cycle"}); }

uint64_t Plan::RepeatsOf(const Cell& cell, Arm arm) const {
  return arm == Arm::kCold ? std::min(cold_repeats, cell.repeats) : cell.repeats;
}

void Plan::OverrideRepeats(uint64_t repeats) {
  for (Cell& cell : cells) cell.repeats = repeats;
}

absl::StatusOr<Plan> ParsePlan(std::string_view text, const std::string& file) {
  toml::table table;
  try {
    table = toml::parse(text);
  } catch (const toml::parse_error& error) {
    return Invalid("{}:{}: {}", file, error.source().begin.line, error.description());
  }
  Complaints complaints{file};
  Reader top(table, complaints);
  Plan plan{.name = file};
  top.Text("name", plan.name);
  ReadPrimary(top, plan);
  top.Within("min_gain", plan.min_gain, 0.01, 0.9);
  top.Within("confidence", plan.confidence, 0.95, 0.999);
  top.Within("engine_cpus", plan.engine_cpus, 0, 1024);
  top.Within("goodput_ttft_ms", plan.good_ttft_ms, 0.001, 3.6e6);
  top.Within("goodput_tpot_ms", plan.good_tpot_ms, 0.001, 3.6e6);
  if (top.Find("arms") == nullptr)
    top.Complain("arms", "is missing; add [arms.current] and [arms.candidate]");
  ReadArms(top.Table("arms"), complaints, plan);
  ReadCells(top, complaints, plan);
  top.RefuseOtherKeys();
  KVTIER_RETURN_IF_ERROR(complaints.first);
  return plan;
}

}  // namespace kvtier::bench::gate
