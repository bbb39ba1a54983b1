#include "base/command_line.h"
#include "base/errors.h"
#include "base/limits.h"
#include "base/runtime_dir.h"
#include "bench/gate/command.h"
#include "bench/gpu/command.h"
#include "bench/harness/trace_flags.h"
#include "bench/replay/demo.h"
#include "bench/replay/report.h"
#include "bench/simulate/command.h"
#include "bench/speed/report.h"
#include "bench/speed/scale.h"

namespace kvtier::bench {
namespace {

struct ReplayCommand {
  explicit ReplayCommand(Command& program)
      : command(program.Subcommand(
            "replay", "Send a trace through a running daemon, comparing every restored byte")) {
    source.AddTo(command, Command::kRequired);
    command.Option("--runtime-dir", options.runtime_dir, "The daemon's runtime directory");
    command.Option("--bytes-per-token", options.bytes_per_token, 1, kMaxSegmentBytes.count(),
                   "KV size of one token", Command::kRequired);
    command.Option("--workers", options.workers, 1, kMaxWorkers,
                   "Concurrent workers; one keeps the trace's order");
    command.Flag("--settle", options.settle, "Let SSD writes finish between requests");
    command.Flag("--json", json, "Print JSON");
  }

  absl::Status Run() {
    KVTIER_ASSIGN_OR_RETURN(const Trace trace, source.Read());
    options.block_tokens = source.block_tokens;
    KVTIER_ASSIGN_OR_RETURN(const ReplayReport report, Replay(trace, options));
    fmt::print("{}", json ? ToJson(report) : ToText(report));
    if (report.wrong_segments > 0)
      return Error(Code::kDataLoss, "{} segments came back wrong", report.wrong_segments);
    if (report.failed_requests > 0)
      return Error(Code::kUnavailable, "{} requests failed; the first: {}", report.failed_requests,
                   report.first_failure);
    return absl::OkStatus();
  }

  Command command;
  TraceFlags source;
  ReplayOptions options{.runtime_dir = DefaultRuntimeDir()};

  bool json = false;
};

struct SpeedCommand {
  explicit SpeedCommand(Command& program)
      : command(program.Subcommand(
            "speed", "Time restores and publishes against this machine's own limits")) {
    command.Option("--dir", options.dir,
                   "A directory on the disk to measure (default: $TMPDIR or /var/tmp)");
    command.Option("--prefix", options.prefix,
                   "Size of the prefix; it takes four times as much memory");
    command.Option("--only", options.only,
                   "host, gpu, or one host ratio by name (default: all that can run)");
    command.Option("--weights", options.weights,
                   "The most that the GPU neighbour streams in one decode step");
    command.Option("--steps", options.steps, 1, 100000,
                   "The fewest decode steps, warm hits or probes for one figure");
    command.Option("--pairs", options.pairs, 1, 1000, "Pairs of runs for each ratio");
    command.Flag("--json", json, "Print JSON");
  }

  absl::Status Run() const {
    KVTIER_ASSIGN_OR_RETURN(const SpeedReport report, MeasureSpeed(options));
    fmt::print("{}", json ? ToJson(report) : ToText(report));
    return absl::OkStatus();
  }

  Command command;
  SpeedOptions options;
  bool json = false;
};

int Main(int argc, char** argv) {
  Command program("kvtier-bench", "Workloads and measurements for kvtier.");
  ReplayCommand replay(program);
  SimulateCommand simulate(program);
  SpeedCommand speed(program);
  GpuCommand gpu(program);
  gate::GateCommand gate(program);
  ScaleOptions sizes;
  Command scale = program.Subcommand(
      "scale", "Measure growth up to a million segments, and write amplification");
  scale.Option("--dir", sizes.dir,
               "A directory with 24 KiB free for each segment (default: $TMPDIR or /var/tmp)");
  scale.Option("--segments", sizes.segments, 10'000, 100'000'000, "The largest of three sizes");
  scale.Option("--churn-mib", sizes.churn_mib, 256, 1 << 24,
               "What is written before the last amplification is measured");
  program.Subcommand("demo", "Serve generated conversations across a crash of the daemon");
  if (const std::optional<int> code = program.Parse(argc, argv)) return *code;

  if (replay.command.chosen()) return program.Finish(replay.Run());
  if (simulate.chosen()) return simulate.Run();
  if (gpu.chosen()) return gpu.Run();
  DeferInterrupts();
  if (gate.chosen()) return gate.Run();
  if (scale.chosen()) return program.Finish(MeasureScale(sizes));
  return program.Finish(speed.command.chosen() ? speed.Run() : RunDemo());
}

}  // namespace
}  // namespace kvtier::bench

int main(int argc, char** argv) { return kvtier::bench::Main(argc, argv); }
