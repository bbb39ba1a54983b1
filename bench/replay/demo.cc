// `kvtier-bench demo`: serves generated conversations through a daemon of its own, kills it, starts
// it again, and prints what each tier served. Fails if a byte is wrong or the restart loses
// anything.
#include <csignal>
#include <fstream>

#include "base/errors.h"
#include "base/size_text.h"
#include "base/text.h"
#include "bench/commands.h"
#include "bench/harness/daemon_process.h"
#include "bench/harness/temp_dir.h"
#include "bench/harness/workloads.h"
#include "bench/replay/replay.h"

namespace kvtier::bench {
namespace {

constexpr size_t kWorkers = 3;
constexpr size_t kConversations = 36;
constexpr size_t kTurns = 5;
constexpr size_t kTurnsBeforeCrash = 3;
constexpr const char* kRow = "{:>4}{:>15}{:>10}{:>10}{:>10}{:>12}{:>7}\n";

// Conversations come in random order, so most move to another process than at their last turn.
absl::StatusOr<ReplayReport> ServeInWorkers(const TempDir& dir, const Trace& turn) {
  std::vector<Process> workers;
  for (size_t worker = 0; worker < kWorkers; ++worker) {
    const std::string path = dir / fmt::format("worker-{}.jsonl", worker);
    std::ofstream file(path);
    for (size_t i = worker; i < turn.size(); i += kWorkers) WriteTrace({turn[i]}, file);
    file.close();
    KVTIER_ASSIGN_OR_RETURN(
        Process started,
        Process::Start({ProgramPath("kvtier-bench"), "replay", path, "--runtime-dir", dir / "run",
                        "--bytes-per-token", "1024", "--json"}));
    workers.push_back(std::move(started));
  }
  ReplayReport total;
  for (Process& worker : workers) {
    const int code = worker.Wait();
    KVTIER_RETURN_IF_ERROR(CheckInterrupt());
    if (code != 0) return Error(Code::kInternal, "a worker failed: {}", worker.err());
    KVTIER_ASSIGN_OR_RETURN(const ReplayReport report, ReplayReportFromJson(worker.out()));
    total += report;
  }
  return total;
}

absl::Status ServeTurns(const TempDir& dir, const std::vector<Trace>& turns, size_t from, size_t to,
                        ReplayReport& total) {
  fmt::print(kRow, "turn", "prompt tokens", "from RAM", "from SSD", "computed", "compared",
             "wrong");
  for (size_t turn = from; turn < to; ++turn) {
    KVTIER_ASSIGN_OR_RETURN(const ReplayReport report, ServeInWorkers(dir, turns[turn]));
    const auto share = [&](Tokens part) {
      return Percent(part.count(), report.input_tokens.count());
    };
    fmt::print(kRow, turn + 1, report.input_tokens.count(), share(report.hits[Tier::kRam]),
               share(report.hits[Tier::kSsd]), share(report.input_tokens - report.hits.total()),
               FormatSize(report.compared), report.wrong_segments);
    std::fflush(stdout);
    total += report;
  }
  return absl::OkStatus();
}

absl::Status RunDemo() {
  DeferInterrupts();
  KVTIER_ASSIGN_OR_RETURN(const TempDir dir, TempDir::Create());
  const auto start_daemon = [&] {
    return DaemonProcess::Start(dir / "run", {"--ram", "160MiB", "--ssd-dir", dir / "ssd", "--ssd",
                                              "512MiB", "--min-free", "0"});
  };
  const std::vector<Trace> turns = GrowingConversations(kConversations, kTurns, /*seed=*/1);
  KVTIER_ASSIGN_OR_RETURN(DaemonProcess first, start_daemon());
  fmt::print(
      "Started kvtierd with 160 MiB of RAM and 512 MiB of SSD in {}.\n"
      "{} worker processes serve {} generated conversations, with stand-in KV of 1 KiB a "
      "token.\n\n",
      dir.path(), kWorkers, kConversations);
  ReplayReport total;
  KVTIER_RETURN_IF_ERROR(ServeTurns(dir, turns, 0, kTurnsBeforeCrash, total));

  KVTIER_ASSIGN_OR_RETURN(const v1::FlushReply flushed, first.admin.Flush());
  first.process.Signal(SIGKILL);
  first.process.Wait();
  KVTIER_ASSIGN_OR_RETURN(const DaemonProcess second, start_daemon());
  KVTIER_ASSIGN_OR_RETURN(const v1::StatusReply status, second.admin.Status());
  const uint64_t recovered = TierIn(status, Tier::kSsd).segments();
  fmt::print(
      "\nFlushed, ran kill -9 on the daemon, and started it again with empty RAM.\nIt recovered {} "
      "of {} segments ({}) from the SSD.\n\n",
      recovered, flushed.ssd_segments(), FormatSize(Bytes(flushed.ssd_bytes())));
  if (recovered != flushed.ssd_segments())
    return absl::DataLossError("the restart lost flushed segments");
  KVTIER_RETURN_IF_ERROR(ServeTurns(dir, turns, kTurnsBeforeCrash, kTurns, total));

  fmt::print(
      "\n{} of all prompt tokens came from the cache. All {} restored were compared byte by byte: "
      "{} wrong.\n",
      Percent(total.hits.total().count(), total.input_tokens.count()), FormatSize(total.compared),
      total.wrong_segments);
  return absl::OkStatus();
}

}  // namespace

Runner DefineDemo(Command command) {
  return [command = std::move(command)] { return command.Finish(RunDemo()); };
}

}  // namespace kvtier::bench
