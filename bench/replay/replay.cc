#include "bench/replay/replay.h"

#include <unistd.h>

#include <atomic>
#include <thread>

#include "base/errors.h"
#include "base/limits.h"
#include "base/runtime_dir.h"
#include "base/size_text.h"
#include "base/text.h"
#include "bench/commands.h"
#include "bench/harness/daemon_process.h"
#include "bench/harness/trace_flags.h"
#include "bench/replay/worker.h"

namespace kvtier::bench {
namespace {

// Shows progress if standard error is a terminal.
ReplayReport RunWorkers(const Trace& trace,
                        const std::vector<std::unique_ptr<ReplayWorker>>& workers,
                        const Admin& admin, bool settle, bool give_clock) {
  const bool on_terminal = isatty(STDERR_FILENO) != 0;
  Mutex mutex;
  ReplayReport total;
  Time next_line;
  std::atomic<size_t> next = 0;
  const auto work = [&](ReplayWorker* worker) {
    for (size_t index = next++; index < trace.size(); index = next++) {
      ReplayReport one{.requests = 1, .input_tokens = trace[index].input};
      absl::Status status = give_clock ? admin.SetClock(trace[index].time) : absl::OkStatus();
      status.Update(worker->Serve(trace[index], one));
      if (settle && status.ok()) status = admin.Settle();
      one.failed_requests = status.ok() ? 0 : 1;
      one.first_failure = Message(status);

      const Lock lock(mutex);
      total += one;
      if (!on_terminal || Clock::now() < next_line) continue;
      next_line = Clock::now() + std::chrono::milliseconds(100);
      fmt::print(stderr, "\r{} of {} requests ({}), hit rate {}, {} wrong, {} failed\033[K",
                 total.requests, trace.size(), Percent(total.requests, trace.size()),
                 Percent(total.hits.total().count(), total.input_tokens.count()),
                 total.wrong_segments, total.failed_requests);
    }
  };
  std::vector<std::jthread> threads;
  threads.reserve(workers.size());
  for (const auto& worker : workers) threads.emplace_back(work, worker.get());
  threads.clear();
  if (on_terminal) fmt::print(stderr, "\r\033[K");
  return total;
}

// Sends each request through a running daemon, unpaced: it restores its longest cached prefix,
// compares every byte, and publishes the rest.
absl::Status Replay(const TraceFlags& source, ReplayOptions options) {
  TraceFacts facts;
  KVTIER_ASSIGN_OR_RETURN(const Trace trace, source.Read(facts));
  options.block_tokens = facts.block.count();
  KVTIER_ASSIGN_OR_RETURN(const Admin admin, Admin::Connect(options.runtime_dir));
  KVTIER_ASSIGN_OR_RETURN(const v1::StatusReply before, admin.Status());
  const Bytes largest =
      std::min(kMaxSegmentBytes, Bytes(TierIn(before, Tier::kRam).capacity_bytes()));
  if (options.segment_size() > largest) {
    return Invalid(
        "--bytes-per-token {} makes segments of {}, larger than the {} that the daemon's RAM tier "
        "takes",
        options.bytes_per_token, FormatSize(options.segment_size()), FormatSize(largest));
  }
  size_t longest = 0;
  for (const TraceRequest& request : trace) longest = std::max(longest, request.ids.size());
  std::vector<std::unique_ptr<ReplayWorker>> workers(options.workers);
  for (auto& worker : workers) {
    KVTIER_ASSIGN_OR_RETURN(worker, ReplayWorker::Attach(options, longest));
  }

  const Time start = Clock::now();
  ReplayReport report = RunWorkers(trace, workers, admin, options.settle, before.reproducible());
  report.time = Clock::now() - start;

  // The last writes count too. If they fail, or the daemon is gone, the requests' figures still
  // stand.
  admin.Settle().IgnoreError();
  if (const auto after = admin.Status(); after.ok()) {
    report.ssd_written = SegmentBytesWritten(*after) - SegmentBytesWritten(before);
  }
  fmt::print("{}", options.json ? ToJson(report) : ToText(report));
  if (report.wrong_segments > 0)
    return Error(Code::kDataLoss, "{} segments came back wrong", report.wrong_segments);
  if (report.failed_requests > 0)
    return Error(Code::kUnavailable, "{} requests failed; the first: {}", report.failed_requests,
                 report.first_failure);
  return absl::OkStatus();
}

}  // namespace

Runner DefineReplay(Command command) {
  const auto source = std::make_shared<TraceFlags>();
  const auto options = std::make_shared<ReplayOptions>(ReplayOptions{DefaultRuntimeDir()});
  source->AddTo(command, Command::kRequired);
  command.Option("--runtime-dir", options->runtime_dir, "The daemon's runtime directory");
  command.Option("--bytes-per-token", options->bytes_per_token, 1, kMaxSegmentBytes.count(),
                 "KV size of one token", Command::kRequired);
  command.Option("--workers", options->workers, 1, kMaxWorkers,
                 "Concurrent workers; one keeps the trace's order");
  command.Flag("--settle", options->settle, "Let SSD writes finish between requests");
  command.Flag("--json", options->json, "Print JSON");
  return [command, source, options] { return command.Finish(Replay(*source, *options)); };
}

}  // namespace kvtier::bench
