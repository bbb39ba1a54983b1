#include "bench/gate/command.h"

#include <fstream>

#include "base/errors.h"
#include "bench/gate/report.h"

namespace kvtier::bench::gate {
namespace {

namespace fs = std::filesystem;

absl::StatusOr<Samples> ReadSamples(const std::string& path) {
  KVTIER_ASSIGN_OR_RETURN(const std::string text, ReadWholeFile(path));
  if (text.find('\0') != std::string::npos)
    return Invalid("{} is not text; if it is compressed, use --from <(xz -dc FILE) or the like",
                   path);
  absl::StatusOr<Samples> samples = ParseSamples(text);
  if (!samples.ok()) return Within(path, samples.status());
  return samples;
}

absl::Status Close(std::ofstream& file, const std::string& path) {
  file.close();
  return file ? absl::OkStatus() : SystemError(errno == 0 ? EIO : errno, "cannot write {}", path);
}

absl::Status Write(const std::string& path, const std::string& content) {
  std::ofstream file(path);
  file << content;
  return Close(file, path);
}

}  // namespace

GateCommand::GateCommand(Command& program)
    : command_(program.Subcommand(
          "gate",
          "Decide whether a candidate is promoted: exit 0 if so, 1 if not, 3 for no verdict")) {
  command_.Option("PLAN", options_.plan_path, "A TOML file of arms and cells");
  command_.Option("--out", out_, "A new directory for the samples and the report",
                  Command::kRequired);
  command_.Option("--from", from_, "Judge a samples.jsonl again, in place of running a plan");
  command_.Option("--repeats", options_.repeats, 1, kMostRepeats, "In place of the plan's");
  command_.Repeated("--cell", "NAME", options_.cells, "Run only this cell; may be repeated");
  command_.Option("--dir", options_.scratch_parent,
                  "A directory on the disk to measure (default: $TMPDIR or /var/tmp)");
  command_.Option(
      "--python", options_.python,
      "For real models: one with kvtier[transformers] (default: build/venv's, or python3)");
}

int GateCommand::Run() const {
  if (options_.plan_path.empty() == from_.empty())
    return command_.UsageError(
        Invalid("give either a PLAN to run, or --from with samples to judge"));
  for (const char* option : {"--repeats", "--cell", "--dir", "--python"}) {
    if (!from_.empty() && command_.given(option))
      return command_.UsageError(
          Invalid("{} is for running a plan, which --from does not", option));
  }
  if (const absl::Status status = CheckOutputIsNew(); !status.ok())
    return command_.UsageError(status);
  return from_.empty() ? Measure() : JudgeAgain();
}

int GateCommand::Measure() const {
  const absl::StatusOr<Experiment> experiment = Experiment::Prepare(options_);
  if (const absl::Status status = experiment.ok() ? CreateOutput() : experiment.status();
      !status.ok())
    return command_.UsageError(status);
  const std::string path = fs::path(out_) / "samples.jsonl";
  std::ofstream file(path);
  experiment->Run(file);
  if (const absl::Status status = Close(file, path); !status.ok()) return NoVerdict(status);
  // From the file, so that --from cannot come to another verdict.
  const absl::StatusOr<Samples> samples = ReadSamples(path);
  return samples.ok() ? Report(*samples) : NoVerdict(samples.status());
}

int GateCommand::JudgeAgain() const {
  const absl::StatusOr<Samples> samples = ReadSamples(from_);
  const absl::Status status = samples.ok() ? CreateOutput() : samples.status();
  return status.ok() ? Report(*samples) : command_.UsageError(status);
}

absl::Status GateCommand::CheckOutputIsNew() const {
  if (std::error_code error; !fs::exists(fs::symlink_status(out_, error))) return absl::OkStatus();
  return Invalid("--out {} exists, and results are never overwritten; name a new directory", out_);
}

absl::Status GateCommand::CreateOutput() const {
  std::error_code error;
  if (fs::create_directories(out_, error)) return absl::OkStatus();
  return SystemError(error ? error.value() : EEXIST, "cannot create --out {}", out_);
}

int GateCommand::Report(const Samples& samples) const {
  const Verdict verdict = Judge(samples);
  const std::string summary = Summary(samples, verdict);
  fmt::print("{}", summary);
  const absl::Status written = Write(fs::path(out_) / "report.md", summary + CellDetails(samples));
  if (!written.ok() || verdict.finding == Finding::kNoVerdict) return NoVerdict(written);
  return verdict.finding == Finding::kPass ? kExitSuccess : kExitFailure;
}

int GateCommand::NoVerdict(const absl::Status& status) const {
  command_.Finish(status);
  return kExitNoData;
}

}  // namespace kvtier::bench::gate
