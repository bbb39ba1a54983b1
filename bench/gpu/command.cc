// `kvtier-bench gpu`; docs/operating/gpu-check.md describes it. This process never calls the
// driver: each part runs in a process of its own, so that a hang or a crash costs only that part.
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
#include "bench/commands.h"
#include "bench/gpu/checks.h"

namespace kvtier::bench {
namespace {

constexpr Bytes kLargestPrefix = GiB(64);

struct GpuFlags : GpuOptions {
  std::string dir;
  std::string only;
  std::string part;
  uint64_t limit_seconds = 60;
  bool json = false;
};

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

absl::StatusOr<PartResult> Supervise(const std::string& part, const GpuFlags& flags) {
  KVTIER_ASSIGN_OR_RETURN(const TempDir dir, TempDir::Create(flags.dir));
  chmod(dir.path().c_str(), 0711);  // A daemon may run as another user.
  KVTIER_ASSIGN_OR_RETURN(Process started, Process::Start(CommandFor(part, dir.path(), flags)));
  auto process = std::make_unique<Process>(std::move(started));
  const Time deadline = Clock::now() + std::chrono::seconds(flags.limit_seconds);
  while (!process->Poll() && Clock::now() < deadline && CheckInterrupt().ok())
    std::this_thread::sleep_for(std::chrono::milliseconds(10));

  const std::optional<int> code = process->Poll();
  absl::StatusOr<PartResult> result = PartResultFromJson(process->out());
  const std::string said = process->LastErrorLine();
  const absl::Status ended = AwaitEndOfPart(std::move(process));
  KVTIER_RETURN_IF_ERROR(CheckInterrupt());
  if (result.ok() && result->verdict == Verdict::kFailed) return result;
  if (!code) {
    return Error(Code::kDeadlineExceeded, "it did not end within {} s{}{}", flags.limit_seconds,
                 ended.ok() ? "" : ", and ", Message(ended));
  }
  if (*code != kExitSuccess)
    return Error(Code::kInternal, "it ended with code {}: {}", *code, said);
  KVTIER_RETURN_IF_ERROR(ended);
  return result;
}

absl::Status CheckFlags(const GpuFlags& flags) {
  if (flags.prefix == Bytes(0) || flags.prefix % kCacheSizeUnit != Bytes(0) ||
      flags.prefix > kLargestPrefix) {
    return Invalid("--prefix {} must be a multiple of {}, up to {}", FormatSize(flags.prefix),
                   FormatSize(kCacheSizeUnit), FormatSize(kLargestPrefix));
  }
  if (flags.weights < MiB(1))
    return Invalid("--weights {} must be at least 1 MiB", FormatSize(flags.weights));
  if (!flags.part.empty() && flags.dir.empty()) return Invalid("--part needs --dir");
  return absl::OkStatus();
}

int RunParts(const Command& command, const GpuFlags& flags) {
  if (const absl::Status usable = CheckFlags(flags); !usable.ok())
    return command.UsageError(usable);
  if (!flags.part.empty()) {
    const PartResult result = RunPart(flags.part, flags.dir, flags);
    fmt::print("{}", ToJson(result));
    return command.Finish(result.verdict == Verdict::kFailed ? absl::InternalError(result.detail)
                                                             : absl::OkStatus());
  }
  std::vector<std::string> parts = PartNames();
  std::erase_if(parts, [&](const std::string& name) { return !name.starts_with(flags.only); });
  if (parts.empty()) {
    return command.UsageError(Invalid("--only {} starts no part's name; they are {}",
                                      Quoted(flags.only), fmt::join(PartNames(), ", ")));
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
    const absl::StatusOr<PartResult> result = Supervise(part, flags);
    results.push_back(result.value_or(PartResult{.detail = std::string(Message(result.status()))}));
    results.back().name = part;
    results.back().seconds = Seconds(Clock::now() - start);
  }
  if (isatty(STDERR_FILENO) != 0) fmt::print(stderr, "\r{:<30}\r", "");
  fmt::print("{}", flags.json ? ToJson(results) : ToText(results));
  return ExitCodeOf(results);
}

}  // namespace

Runner DefineGpu(Command command) {
  const auto flags = std::make_shared<GpuFlags>();
  command.Option("--only", flags->only, "Run only the parts whose names start with this");
  command.Option("--dir", flags->dir,
                 "A directory on a disk, with 1 GiB free (default: $TMPDIR or /var/tmp)");
  command.Option("--prefix", flags->prefix,
                 "Size of the timed prefix; it takes three times as much RAM, and twice as much "
                 "device memory");
  command.Option("--pairs", flags->pairs, 1, 1000, "Pairs of runs for each ratio");
  command.Option("--weights", flags->weights,
                 "The most that the neighbour streams in one decode step");
  command.Option("--steps", flags->steps, 1, 100000, "Decode steps for one p99");
  command.Option("--limit-seconds", flags->limit_seconds, 1, 86400, "How long each part may take");
  command.Option("--part", flags->part,
                 "For a debugger: run one part in this process, in the empty directory --dir");
  command.Flag("--json", flags->json, "Print JSON");
  return [command, flags] { return RunParts(command, *flags); };
}

}  // namespace kvtier::bench
