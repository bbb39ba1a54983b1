#include "bench/replay/replay.h"

#include <unistd.h>

#include <atomic>
#include <thread>

#include "base/errors.h"
#include "base/limits.h"
#include "base/size_text.h"
#include "base/text.h"
#include "bench/replay/worker.h"
#include "client/admin.h"

namespace kvtier::bench {
namespace {

// The workers' common total, and the progress line that shows it.
class Tally {
 public:
  explicit Tally(size_t requests) : requests_(requests) {}
  ~Tally() {
    if (on_terminal_) fmt::print(stderr, "\r\033[K");
  }

  void Add(const ReplayReport& one) {
    const Lock lock(mutex_);
    total_ += one;
    if (!on_terminal_ || Clock::now() < next_line_) return;
    next_line_ = Clock::now() + std::chrono::milliseconds(100);
    fmt::print(stderr, "\r{} of {} requests ({}), hit rate {}, {} wrong, {} failed\033[K",
               total_.requests, requests_, Percent(total_.requests, requests_),
               Percent(total_.hit_tokens().count(), total_.input_tokens.count()),
               total_.wrong_segments, total_.failed_requests);
  }

  ReplayReport total() {
    const Lock lock(mutex_);
    return total_;
  }

 private:
  const size_t requests_;
  const bool on_terminal_ = isatty(STDERR_FILENO) != 0;
  Mutex mutex_;
  ReplayReport total_ ABSL_GUARDED_BY(mutex_);
  Time next_line_ ABSL_GUARDED_BY(mutex_);
};

Bytes SegmentBytesWritten(const v1::StatusReply& status) {
  return Bytes(TierIn(status, Tier::kSsd).written_bytes() - status.ssd().index_written_bytes());
}

ReplayReport RunWorkers(const Trace& trace,
                        const std::vector<std::unique_ptr<ReplayWorker>>& workers,
                        const Admin& admin, bool settle, bool give_clock) {
  Tally tally(trace.size());
  std::atomic<size_t> next = 0;
  const auto work = [&](ReplayWorker* worker) {
    for (size_t index = next++; index < trace.size(); index = next++) {
      absl::Status status = give_clock ? admin.SetClock(trace[index].time) : absl::OkStatus();
      ReplayReport one = worker->Serve(trace[index]);
      if (settle && one.failed_requests == 0) status.Update(admin.Settle());
      if (!status.ok() && one.failed_requests == 0) {
        one.failed_requests = 1;
        one.first_failure = Message(status);
      }
      tally.Add(one);
    }
  };
  std::vector<std::jthread> threads;
  threads.reserve(workers.size());
  for (const auto& worker : workers) threads.emplace_back(work, worker.get());
  threads.clear();
  return tally.total();
}

}  // namespace

Tokens ReplayReport::hit_tokens() const {
  Tokens total;
  for (const Tier tier : kTiers) total += hit_tokens_by_tier[tier];
  return total;
}

ReplayReport& ReplayReport::operator+=(const ReplayReport& other) {
  requests += other.requests;
  input_tokens += other.input_tokens;
  for (const Tier tier : kTiers) hit_tokens_by_tier[tier] += other.hit_tokens_by_tier[tier];
  compared += other.compared;
  wrong_segments += other.wrong_segments;
  failed_requests += other.failed_requests;
  if (first_failure.empty()) first_failure = other.first_failure;
  return *this;
}

absl::StatusOr<ReplayReport> Replay(const Trace& trace, const ReplayOptions& options) {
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
  return report;
}

}  // namespace kvtier::bench
