#include "bench/gpu/command.h"

#include <fmt/format.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <thread>

#include "base/errors.h"
#include "base/size_text.h"
#include "base/text.h"
#include "bench/gpu/parts.h"
#include "bench/gpu/rig.h"
#include "bench/harness/temp_dir.h"

namespace kvtier::bench {
namespace {

constexpr Bytes kLargestPrefix = GiB(64);

// Every process of a part is killed when its parent ends, and then becomes this one's child.
absl::Status AwaitEndOfPart(std::unique_ptr<Process> part) {
  part->Signal(SIGKILL);
  absl::Status ended = Eventually([&] {
    pid_t child = 0;
    while (part->Poll() && (child = waitpid(-1, nullptr, WNOHANG)) > 0) {
    }
    return child < 0 ? absl::OkStatus()
                     : absl::InternalError("one of its processes survives SIGKILL");
  });
  // The destructor would wait for a process that is stuck in the driver.
  if (!part->Poll()) std::ignore = part.release();
  return ended;
}

}  // namespace

GpuCommand::GpuCommand(Command& program)
    : command_(program.Subcommand(
          "gpu", "Check and time every path to this machine's GPUs, and print one page")) {
  command_.Option("--only", only_, "Run only the parts whose names start with this");
  command_.Option("--dir", dir_,
                  "A directory on a disk, with 1 GiB free (default: $TMPDIR or /var/tmp)");
  command_.Option("--prefix", options_.prefix,
                  "Size of the timed prefix; it takes three times as much RAM, and twice as much "
                  "device memory");
  command_.Option("--pairs", options_.pairs, 1, 1000, "Pairs of runs for each ratio");
  command_.Option("--weights", options_.weights,
                  "The most that the neighbour streams in one decode step");
  command_.Option("--steps", options_.steps, 1, 100000, "Decode steps for one p99");
  command_.Option("--limit-seconds", limit_seconds_, 1, 86400, "How long each part may take");
  command_.Option("--part", part_,
                  "For a debugger: run one part in this process, in the empty directory --dir");
  command_.Flag("--json", json_, "Print JSON");
}

int GpuCommand::RunPartHere() const {
  if (dir_.empty()) return command_.UsageError(Invalid("--part needs --dir"));
  if (part_.ends_with(kVictimSuffix)) {
    return command_.Finish(
        RunVictim(part_.substr(0, part_.size() - kVictimSuffix.size()), dir_, options_));
  }
  const PartResult result = RunPart(part_, dir_, options_);
  fmt::print("{}", ToJson(result));
  return result.verdict == Verdict::kFailed ? kExitFailure : kExitSuccess;
}

absl::StatusOr<PartResult> GpuCommand::Supervise(const std::string& part) const {
  KVTIER_ASSIGN_OR_RETURN(const TempDir dir, TempDir::Create(dir_));
  chmod(dir.path().c_str(), 0711);  // A daemon may run as another user.
  KVTIER_ASSIGN_OR_RETURN(Process started, Process::Start(CommandFor(part, dir.path(), options_)));
  auto process = std::make_unique<Process>(std::move(started));
  const Time deadline = Clock::now() + std::chrono::seconds(limit_seconds_);
  while (!process->Poll() && Clock::now() < deadline && CheckInterrupt().ok())
    std::this_thread::sleep_for(std::chrono::milliseconds(10));

  const std::optional<int> code = process->Poll();
  absl::StatusOr<PartResult> result = PartResultFromJson(process->out());
  const std::string said = process->LastErrorLine();
  const absl::Status ended = AwaitEndOfPart(std::move(process));
  KVTIER_RETURN_IF_ERROR(CheckInterrupt());
  if (result.ok() && result->verdict == Verdict::kFailed) return result;
  if (!code) {
    return Error(Code::kDeadlineExceeded, "it did not end within {} s{}{}", limit_seconds_,
                 ended.ok() ? "" : ", and ", Message(ended));
  }
  if (*code != kExitSuccess)
    return Error(Code::kInternal, "it ended with code {}: {}", *code, said);
  KVTIER_RETURN_IF_ERROR(ended);
  return result;
}

int GpuCommand::Run() const {
  if (options_.prefix == Bytes(0) || options_.prefix % kCacheSizeUnit != Bytes(0) ||
      options_.prefix > kLargestPrefix) {
    return command_.UsageError(Invalid("--prefix {} must be a multiple of {}, up to {}",
                                       FormatSize(options_.prefix), FormatSize(kCacheSizeUnit),
                                       FormatSize(kLargestPrefix)));
  }
  if (options_.weights < MiB(1))
    return command_.UsageError(
        Invalid("--weights {} must be at least 1 MiB", FormatSize(options_.weights)));
  if (!part_.empty()) return RunPartHere();

  std::vector<std::string> parts = PartNames();
  std::erase_if(parts, [&](const std::string& name) { return !name.starts_with(only_); });
  if (parts.empty()) {
    return command_.UsageError(Invalid("--only {} starts no part's name; they are {}",
                                       Quoted(only_), fmt::join(PartNames(), ", ")));
  }
  parts.emplace(parts.begin(), kMachinePart);
  DeferInterrupts();
  prctl(PR_SET_CHILD_SUBREAPER, 1);
  std::vector<PartResult> results;
  for (const std::string& part : parts) {
    if (!results.empty() && results.front().verdict != Verdict::kPassed) break;
    if (!results.empty() && results.back().verdict != Verdict::kPassed && !CheckInterrupt().ok()) {
      results.push_back({part, Verdict::kNotRun, "interrupted"});
      continue;
    }
    if (isatty(STDERR_FILENO) != 0) fmt::print(stderr, "\r{:<30}\r", part);
    const Time start = Clock::now();
    const absl::StatusOr<PartResult> result = Supervise(part);
    results.push_back(result.value_or(PartResult{.detail = std::string(Message(result.status()))}));
    results.back().name = part;
    results.back().seconds = Seconds(Clock::now() - start);
  }
  if (isatty(STDERR_FILENO) != 0) fmt::print(stderr, "\r{:<30}\r", "");
  fmt::print("{}", json_ ? ToJson(results) : ToText(results));
  return ExitCodeOf(results);
}

}  // namespace kvtier::bench
