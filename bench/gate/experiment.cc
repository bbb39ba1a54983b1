#include "bench/gate/experiment.h"

#include <fmt/chrono.h>

#include <algorithm>

#include "absl/strings/str_replace.h"
#include "base/errors.h"
#include "base/limits.h"
#include "base/size_text.h"
#include "base/text.h"
#include "bench/harness/process.h"

namespace kvtier::bench::gate {
namespace {

namespace fs = std::filesystem;

constexpr Bytes kLeastSsd = MiB(8);
// kvtierd's default --min-free, under which it would stop writing.
constexpr Bytes kDiskReserve = GiB(1);
// Bounds the time and memory that go into the workload itself.
constexpr uint64_t kMostPromptTokens = 1'000'000'000;

absl::StatusOr<std::string> FileSha256(const std::string& path) {
  KVTIER_ASSIGN_OR_RETURN(const std::string content, ReadWholeFile(path));
  return HexSha256(content);
}

Bytes SsdOf(const Cell& cell, Bytes distinct_kv) {
  if (cell.ssd > Bytes(0)) return cell.ssd;
  const Bytes share(
      static_cast<uint64_t>(static_cast<double>(distinct_kv.count()) / cell.pressure));
  return std::max(RoundUp(share, MiB(1)), kLeastSsd);
}

absl::Status CheckDisk(Bytes ssd, const TempDir& scratch) {
  std::error_code error;
  const Bytes free(fs::space(scratch.path(), error).available);
  if (ssd + kDiskReserve <= free) return absl::OkStatus();
  return Invalid(
      "its SSD tier of {} and a reserve of {} need more than the {} that are free; shrink "
      "it or choose another --dir",
      FormatSize(ssd), FormatSize(kDiskReserve), FormatSize(free));
}

absl::Status MissingInput(const std::string& name) {
  return Error(Code::kNotFound, "{} is missing; give its directory as --inputs", name);
}

std::string DefaultPython(Backend backend) {
  const fs::path own = fs::path(ProgramPath("")).parent_path().parent_path() /
                       (backend == Backend::kLlamaCpp ? "llama-cpp" : "venv") / "bin/python";
  std::error_code error;
  return fs::exists(own, error) ? own.string() : "python3";
}

}  // namespace

absl::StatusOr<Experiment> Experiment::Prepare(const ExperimentOptions& options) {
  KVTIER_ASSIGN_OR_RETURN(std::string text, ReadWholeFile(options.plan_path));
  const std::string file = fs::path(options.plan_path).filename();
  KVTIER_ASSIGN_OR_RETURN(Plan plan, ParsePlan(text, file));
  if (options.repeats > 0) plan.OverrideRepeats(options.repeats);
  for (const std::string& name : options.cells) {
    if (std::ranges::none_of(plan.cells, [&](const Cell& cell) { return cell.name == name; }))
      return Invalid("--cell {} is not a cell of {}", Quoted(name), file);
  }

  KVTIER_ASSIGN_OR_RETURN(TempDir scratch, TempDir::Create(options.scratch_parent));
  Experiment experiment(options, std::move(scratch));
  experiment.plan_ = std::move(plan);
  experiment.cpus_ = CpuSplit::Of(experiment.plan_.engine_cpus);
  experiment.header_ = {.plan_file = file,
                        .plan_text = std::move(text),
                        .repeats = options.repeats,
                        .started = fmt::format("{:%F %R} UTC", fmt::gmtime(std::time(nullptr))),
                        .machine = DescribeMachine(experiment.cpus_)};
  KVTIER_ASSIGN_OR_RETURN(experiment.header_.gate_sha256, FileSha256("/proc/self/exe"));
  for (const Cell& cell : experiment.plan_.cells) {
    KVTIER_RETURN_IF_ERROR(
        Within(fmt::format("{}: cell {}", file, Quoted(cell.name)), experiment.CheckFits(cell)));
  }
  for (const Arm arm : kArmsWithDaemon)
    KVTIER_RETURN_IF_ERROR(
        Within(fmt::format("{}: arm {}", file, Name(arm)), experiment.CheckArm(arm)));
  return experiment;
}

bool Experiment::IsChosen(const Cell& cell) const {
  return options_.cells.empty() || std::ranges::count(options_.cells, cell.name) > 0;
}

std::string Experiment::BesidePlan(const std::string& path) const {
  return fs::absolute(options_.plan_path).parent_path() / path;
}

std::string Experiment::InputPath(const std::string& path) const {
  return options_.inputs.empty() ? BesidePlan(path)
                                 : (fs::absolute(options_.inputs) / path).string();
}

absl::StatusOr<Workload> Experiment::WorkloadOf(const Cell& cell) const {
  const WorkloadSpec& spec = cell.workload;
  if (spec.trace.empty()) return Generate(spec);
  const std::string path = InputPath(spec.trace);
  if (std::error_code error; !fs::exists(path, error)) return MissingInput(spec.trace);
  // Timestamps are not used, and in the finest unit none is too far from the first.
  const absl::StatusOr<Trace> trace =
      ReadTraceFile(path, {.block = spec.trace_block, .time_unit = std::chrono::nanoseconds(1)});
  if (!trace.ok()) {
    return Invalid("{}", absl::StrReplaceAll(trace.status().message(),
                                             {{"--block-tokens", "trace_block_tokens"}}));
  }
  return Scale(*trace, spec, cell.segment);
}

DaemonSpec Experiment::DaemonOf(Arm arm, Bytes ram, Bytes ssd) const {
  const ArmSpec& spec = plan_.arms[arm];
  return {.binary = spec.binary.empty() ? ProgramPath("kvtierd") : BesidePlan(spec.binary),
          .flags = spec.flags,
          .ram = ram,
          .ssd = arm == Arm::kDiskOff ? Bytes(0) : ssd};
}

// A real model's size is not known until it is loaded, and a GPU's cell may be for another machine.
absl::Status Experiment::CheckFits(const Cell& cell) const {
  const WorkloadSpec& load = cell.workload;
  if (load.trace.empty() &&
      (load.prefix + load.suffix * kMostTurns).count() * load.requests > kMostPromptTokens)
    return Invalid("its prompts may have over {} tokens in all; use fewer requests",
                   kMostPromptTokens);
  if (!IsChosen(cell) || cell.backend == Backend::kCuda || cell.backend == Backend::kMetal)
    return absl::OkStatus();
  const absl::StatusOr<Workload> workload = WorkloadOf(cell);
  if (absl::IsNotFound(workload.status())) return absl::OkStatus();  // It is listed as not run.
  KVTIER_RETURN_IF_ERROR(workload.status());
  const ModelledSizes sizes =
      cell.is_modelled() ? SizesOfModelled(cell, *workload) : ModelledSizes();
  if (const Bytes available = AvailableMemory(); sizes.memory + cell.ram > available) {
    return Invalid(
        "it needs {} for the engine and {} for the RAM tier, but {} of memory is "
        "available; lower concurrency, prefix_tokens or ram",
        FormatSize(sizes.memory), FormatSize(cell.ram), FormatSize(available));
  }
  if (const Bytes most = std::min(cell.ram, kMaxSegmentBytes); sizes.largest_segment > most) {
    return Invalid(
        "a segment of {} cannot be stored, as the limit is {}; raise ram or lower "
        "segment_tokens",
        FormatSize(sizes.largest_segment), FormatSize(most));
  }
  return CheckDisk(SsdOf(cell, sizes.distinct_kv), scratch_);
}

absl::Status Experiment::CheckArm(Arm arm) {
  const DaemonSpec spec = DaemonOf(arm, MiB(8), kLeastSsd);
  KVTIER_ASSIGN_OR_RETURN(header_.binary_sha256[std::string(Name(arm))], FileSha256(spec.binary));
  KVTIER_ASSIGN_OR_RETURN(TempDir dir, TempDir::Create(scratch_.path()));
  return ArmDaemon(spec, std::move(dir)).Start();
}

absl::StatusOr<std::unique_ptr<Engine>> Experiment::StartEngine(
    Cell cell, const absl::StatusOr<Workload>& workload) const {
  if (!IsChosen(cell)) return absl::CancelledError("--cell left it out");
  KVTIER_RETURN_IF_ERROR(workload.status());
  if (cell.backend == Backend::kMetal)
    return absl::UnimplementedError("Metal needs macOS, and the daemon runs only on Linux");
  if (const Bytes available = AvailableMemory(); cell.ram > available) {
    return Error(Code::kResourceExhausted, "its RAM tier of {} is more than the {} available",
                 FormatSize(cell.ram), FormatSize(available));
  }
  if (cell.is_modelled()) return StartModelledEngine(cell, *workload, cpus_);
  if (std::error_code error; cell.config.empty() && fs::exists(InputPath(cell.model), error)) {
    cell.model = InputPath(cell.model);
  } else if (cell.backend == Backend::kLlamaCpp) {
    return MissingInput(cell.model);
  }
  const std::string python =
      options_.python.empty() ? DefaultPython(cell.backend) : options_.python;
  return StartPythonEngine(cell, *workload, cpus_, python, scratch_);
}

void Experiment::Run(std::ostream& samples) const {
  const CpuScope scope(cpus_.rest);
  samples << ToLine(header_) << std::flush;
  for (const Cell& cell : plan_.cells) {
    if (CheckInterrupt().ok() && samples) RunCell(cell, samples);
  }
}

void Experiment::RunCell(const Cell& cell, std::ostream& samples) const {
  const Time start = Clock::now();
  const absl::StatusOr<Workload> workload = WorkloadOf(cell);
  CellRecord record{.name = cell.name};
  const absl::StatusOr<std::unique_ptr<Engine>> engine = StartEngine(cell, workload);
  if (!CheckInterrupt().ok()) return;  // Or an optional cell would pass for one that cannot run.
  absl::Status runnable = engine.status();
  if (engine.ok()) {
    const EngineFacts& facts = (*engine)->facts();
    record.engine = facts.description;
    record.workload_sha256 = HexSha256(ToJson(*workload));
    record.model_sha256 = facts.model_sha256;
    record.distinct_kv_bytes = facts.distinct_kv.count();
    record.ssd_bytes = SsdOf(cell, facts.distinct_kv).count();
    runnable = CheckDisk(Bytes(record.ssd_bytes), scratch_);
  }
  record.not_run = Message(runnable);
  samples << ToLine(record) << std::flush;
  if (!runnable.ok()) return fmt::print(stderr, "{}: not run: {}\n", cell.name, record.not_run);

  const auto perform = [&](gate::Run run) {
    if (!CheckInterrupt().ok() || !samples) return;
    const DaemonSpec daemon = DaemonOf(run.arm, cell.ram, Bytes(record.ssd_bytes));
    if (run.arm != Arm::kCold && FileSha256(daemon.binary).value_or("") !=
                                     header_.binary_sha256.at(std::string(Name(run.arm)))) {
      run.error = "the arm's binary has changed since the gate started";
    } else {
      Perform(cell, **engine, daemon, scratch_, run);
    }
    if (!run.error.empty()) fmt::print(stderr, "{}: {}: {}\n", cell.name, Name(run.arm), run.error);
    samples << ToLine(run) << std::flush;
  };
  // The checks come first, so that they also warm the engine up.
  perform({Trial::kCorruption, Arm::kCandidate});
  perform({Trial::kFallback, Arm::kCandidate});
  for (uint64_t repeat = 0; repeat < cell.repeats && CheckInterrupt().ok(); ++repeat) {
    for (const Arm arm : OrderOf(repeat)) {
      if (repeat < plan_.RepeatsOf(cell, arm)) perform({Trial::kTimed, arm, repeat});
    }
    fmt::print(stderr, "{}: repeat {} of {} after {:.1f} s\n", cell.name, repeat + 1, cell.repeats,
               Seconds(Clock::now() - start));
  }
}

}  // namespace kvtier::bench::gate
