// `kvtier-bench gate`. Only a rejection exits with 1: an error on the way leaves no verdict.
#include <fstream>

#include "base/errors.h"
#include "bench/commands.h"
#include "bench/gate/experiment.h"
#include "bench/gate/report.h"
#include "bench/harness/process.h"

namespace kvtier::bench {
namespace gate {
namespace {

namespace fs = std::filesystem;

struct Flags : ExperimentOptions {
  std::string out;
  std::string from;
};

absl::Status CheckFlags(const Command& command, const Flags& flags) {
  if (flags.plan_path.empty() == flags.from.empty())
    return Invalid("give either a PLAN to run, or --from with samples to judge");
  for (const char* option : {"--repeats", "--cell", "--dir", "--inputs", "--python"}) {
    if (!flags.from.empty() && command.given(option))
      return Invalid("{} is for running a plan, which --from does not", option);
  }
  if (std::error_code error; fs::exists(fs::symlink_status(flags.out, error)))
    return Invalid("--out {} exists, and results are never overwritten; name a new directory",
                   flags.out);
  return absl::OkStatus();
}

absl::Status CreateOutput(const std::string& out) {
  std::error_code error;
  if (fs::create_directories(out, error)) return absl::OkStatus();
  return SystemError(error ? error.value() : EEXIST, "cannot create --out {}", out);
}

absl::Status Write(const std::string& path, const auto& write_to) {
  std::ofstream file(path);
  write_to(file);
  file.close();
  return file ? absl::OkStatus() : SystemError(errno == 0 ? EIO : errno, "cannot write {}", path);
}

absl::StatusOr<Samples> ReadSamples(const std::string& path) {
  KVTIER_ASSIGN_OR_RETURN(const std::string text, ReadWholeFile(path));
  if (text.find('\0') != std::string::npos)
    return Invalid("{} is not text; if it is compressed, use --from <(xz -dc FILE) or the like",
                   path);
  absl::StatusOr<Samples> samples = ParseSamples(text);
  if (!samples.ok()) return Within(path, samples.status());
  return samples;
}

absl::StatusOr<Finding> Report(const Samples& samples, const fs::path& out) {
  const Verdict verdict = Judge(samples);
  const std::string summary = Summary(samples, verdict);
  fmt::print("{}", summary);
  KVTIER_RETURN_IF_ERROR(Write(
      out / "report.md", [&](std::ostream& file) { file << summary << CellDetails(samples); }));
  return verdict.finding;
}

absl::StatusOr<Finding> Measure(const Experiment& experiment, const fs::path& out) {
  const std::string path = out / "samples.jsonl";
  KVTIER_RETURN_IF_ERROR(Write(path, [&](std::ostream& file) { experiment.Run(file); }));
  // From the file, so that --from cannot come to another verdict.
  KVTIER_ASSIGN_OR_RETURN(const Samples samples, ReadSamples(path));
  return Report(samples, out);
}

// An error means that nothing could run.
absl::StatusOr<int> RunGate(const Command& command, const Flags& flags) {
  KVTIER_RETURN_IF_ERROR(CheckFlags(command, flags));
  absl::StatusOr<Finding> finding;
  if (flags.from.empty()) {
    KVTIER_ASSIGN_OR_RETURN(const Experiment experiment, Experiment::Prepare(flags));
    KVTIER_RETURN_IF_ERROR(CreateOutput(flags.out));
    finding = Measure(experiment, flags.out);
  } else {
    KVTIER_ASSIGN_OR_RETURN(const Samples samples, ReadSamples(flags.from));
    KVTIER_RETURN_IF_ERROR(CreateOutput(flags.out));
    finding = Report(samples, flags.out);
  }
  command.Finish(finding.status());
  if (!finding.ok() || *finding == Finding::kNoVerdict) return kExitNoData;
  return *finding == Finding::kPass ? kExitSuccess : kExitFailure;
}

}  // namespace
}  // namespace gate

Runner DefineGate(Command command) {
  const auto flags = std::make_shared<gate::Flags>();
  command.Option("PLAN", flags->plan_path, "A TOML file of arms and cells");
  command.Option("--out", flags->out, "A new directory for the samples and the report",
                 Command::kRequired);
  command.Option("--from", flags->from, "Judge a samples.jsonl again, in place of running a plan");
  command.Option("--repeats", flags->repeats, 1, gate::kMostRepeats, "In place of the plan's");
  command.Repeated("--cell", "NAME", flags->cells, "Run only this cell; may be repeated");
  command.Option("--dir", flags->scratch_parent,
                 "A directory on the disk to measure (default: $TMPDIR or /var/tmp)");
  command.Option("--inputs", flags->inputs,
                 "The directory of the cells' models and traces (default: the plan's)");
  command.Option(
      "--python", flags->python,
      "For real models (default: that of build/llama-cpp or build/venv, or else python3)");
  return [command, flags] {
    DeferInterrupts();
    const absl::StatusOr<int> code = gate::RunGate(command, *flags);
    return code.ok() ? *code : command.UsageError(code.status());
  };
}

}  // namespace kvtier::bench
