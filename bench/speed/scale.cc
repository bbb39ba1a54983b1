// `kvtier-bench scale`: prints how start-up, memory, lookups and evictions grow with the number of
// segments, how long the cache's lock is held, the cost of a policy's decisions, and the SSD's
// write amplification. Fails if memory passes its stated bound.
#include <random>

#include "base/errors.h"
#include "base/size_text.h"
#include "bench/commands.h"
#include "bench/harness/statistics.h"
#include "bench/harness/worker.h"
#include "bench/speed/decisions.h"
#include "bench/speed/lock_holds.h"
#include "storage/extent.h"

namespace kvtier::bench {
namespace {

constexpr size_t kChain = 100;
constexpr size_t kSamples = 200;
// The index gets 1/64 of the budget and charges 348 bytes a row. Little of the rest is used.
constexpr Bytes kBudgetPerSegment = KiB(24);
constexpr Bytes kFixedMemory = MiB(64);
constexpr Bytes kMemoryPerSegment{300};
constexpr const char* kRow = "{:<8}{:>10}{:>12}{:>12}{:>12}{:>14}{:>14}\n";

struct ScaleOptions {
  std::string dir;
  uint64_t segments = 1'000'000;  // The largest of three sizes, a factor of ten apart.
  uint64_t churn_mib = 8192;
};

absl::StatusOr<uint64_t> ProcNumber(const OwnDaemon& daemon, const char* file, const char* field) {
  const std::string value =
      ProcField(fmt::format("/proc/{}/{}", daemon.running->process.pid(), file), field);
  if (value.empty())
    return Error(Code::kNotFound, "this kernel has no {} in /proc/PID/{}", field, file);
  return std::stoull(value);
}

// Microseconds for each key.
absl::StatusOr<double> MedianOf(const std::function<KeyChain(size_t)>& chain,
                                const std::function<absl::Status(KeySpan)>& call) {
  std::vector<double> times;
  for (size_t sample = 0; sample < kSamples; ++sample) {
    const KeyChain keys = chain(sample);
    const Time start = Clock::now();
    KVTIER_RETURN_IF_ERROR(call(keys));
    times.push_back(Seconds(Clock::now() - start) * 1e6 / kChain);
  }
  return Quantile(times, 0.5);
}

// At the largest size, it appends a table of the lock's use to `holds`.
absl::Status MeasureSize(const ScaleOptions& options, const std::string& policy, uint64_t segments,
                         std::string& holds) {
  KVTIER_ASSIGN_OR_RETURN(const TempDir dir, TempDir::Create(options.dir));
  KVTIER_ASSIGN_OR_RETURN(const SharedMemory memory, SharedMemory::Create(kPageSize));
  OwnDaemon daemon{dir, memory};
  const Bytes ssd = kBudgetPerSegment * segments + MiB(16);
  const std::vector<std::string> flags = {
      "--ram",    "16MiB", "--ssd",          SizeFlag(ssd),
      "--policy", policy,  "--max-segments", std::to_string(segments + kChain + 1)};
  KVTIER_RETURN_IF_ERROR(daemon.Restart(flags).status());
  const uint64_t chains = segments / kChain;
  for (uint64_t number = 0; number < chains; ++number) {
    KVTIER_RETURN_IF_ERROR(daemon.Fill(NumberedChain(number, kChain), kPageSize));
    if (number % 16 == 0 || number + 1 == chains)
      KVTIER_RETURN_IF_ERROR(daemon.running->admin.Flush().status());
  }
  KVTIER_ASSIGN_OR_RETURN(const Duration start_up, daemon.Restart(flags));

  std::mt19937_64 random(1);
  KVTIER_ASSIGN_OR_RETURN(
      const double lookup,
      MedianOf([&](size_t) { return NumberedChain(random() % chains, kChain); },
               [&](KeySpan keys) {
                 return daemon.worker->client.Probe(daemon.worker->space, keys).hit.length == kChain
                            ? absl::OkStatus()
                            : absl::InternalError("a stored chain is missing");
               }));
  // At --max-segments, each new segment evicts one.
  KVTIER_ASSIGN_OR_RETURN(
      const double eviction,
      MedianOf([&](size_t sample) { return NumberedChain(chains + sample, kChain); },
               [&](KeySpan keys) { return daemon.Fill(keys, kPageSize); }));
  KVTIER_ASSIGN_OR_RETURN(const uint64_t kibibytes, ProcNumber(daemon, "status", "RssAnon"));
  KVTIER_ASSIGN_OR_RETURN(const v1::StatusReply status, daemon.running->admin.Status());
  const Bytes bound =
      kFixedMemory + kMemoryPerSegment * std::max(segments, status.remembered_keys());
  fmt::print(kRow, policy, segments, fmt::format("{:.2f}", Seconds(start_up)),
             FormatSize(KiB(kibibytes)), FormatSize(bound), fmt::format("{:.2f}", lookup),
             fmt::format("{:.2f}", eviction));
  std::fflush(stdout);
  if (KiB(kibibytes) > bound) return absl::InternalError("the daemon's memory is over its bound");
  if (segments < options.segments) return absl::OkStatus();
  KVTIER_ASSIGN_OR_RETURN(const std::string table, MeasureLockHolds(daemon, chains, kChain, ssd));
  holds +=
      fmt::format("\nThe cache's lock, with {} segments under {}:\n{}", segments, policy, table);
  return absl::OkStatus();
}

// What the kernel counts as written by the daemon, over the segments' own bytes. Hits scatter the
// evictions over the index.
absl::StatusOr<double> Amplification(OwnDaemon& daemon, Bytes volume, bool mixed,
                                     uint64_t& number) {
  const auto written = [&]() -> absl::StatusOr<std::pair<uint64_t, uint64_t>> {
    KVTIER_RETURN_IF_ERROR(daemon.running->admin.Flush().status());
    KVTIER_ASSIGN_OR_RETURN(const v1::StatusReply status, daemon.running->admin.Status());
    KVTIER_ASSIGN_OR_RETURN(const uint64_t by_kernel, ProcNumber(daemon, "io", "write_bytes"));
    return std::pair(by_kernel, SegmentBytesWritten(status).count());
  };
  KVTIER_ASSIGN_OR_RETURN(const auto before, written());
  std::mt19937_64 random(number);
  for (Bytes sent; sent < volume; ++number) {
    const Bytes segment =
        mixed ? (KiB(256) + kPageSize * (random() % 64)) * (1 << random() % 4) : KiB(256);
    const size_t length = mixed ? 1 + random() % 16 : 64;
    KVTIER_RETURN_IF_ERROR(daemon.Fill(NumberedChain(number, length), segment));
    if (mixed)
      daemon.worker->client.Acquire(daemon.worker->space,
                                    NumberedChain(number - random() % 128, 4));
    sent += segment * length;
  }
  KVTIER_ASSIGN_OR_RETURN(const auto after, written());
  return static_cast<double>(after.first - before.first) /
         static_cast<double>(after.second - before.second);
}

absl::Status MeasureScale(const ScaleOptions& options) {
  fmt::print(kRow, "policy", "segments", "start-up s", "memory", "its bound", "lookup us/key",
             "evict us/key");
  std::string holds;
  for (const char* policy : {"lru", "benefit"}) {
    for (const uint64_t share : {100, 10, 1})
      KVTIER_RETURN_IF_ERROR(MeasureSize(options, policy, options.segments / share, holds));
  }
  fmt::print("{}", holds);
  fmt::print("\nThe policy alone, with {} segments, in microseconds for each segment:\n",
             options.segments);
  for (const PolicyKind kind : {PolicyKind::kLru, PolicyKind::kBenefit}) {
    const DecisionTimes times = TimeDecisions(kind, options.segments);
    fmt::print(
        "{:<8}hit {:.2f}, admission {:.2f}, eviction {:.2f}; 99.99% of calls end within {:.0f}\n",
        Name(kind), times.hit * 1e6, times.admission * 1e6, times.eviction * 1e6,
        times.longest_call * 1e6);
  }
  std::fflush(stdout);
  const Bytes churn = MiB(options.churn_mib);
  KVTIER_ASSIGN_OR_RETURN(const TempDir dir, TempDir::Create(options.dir));
  KVTIER_ASSIGN_OR_RETURN(const SharedMemory memory, SharedMemory::Create(MiB(4)));
  OwnDaemon daemon{dir, memory};
  KVTIER_RETURN_IF_ERROR(
      daemon.Restart({"--ram", "256MiB", "--ssd", SizeFlag(churn / 8), "--policy", "lru"})
          .status());
  uint64_t number = 0;
  KVTIER_ASSIGN_OR_RETURN(const double sustained, Amplification(daemon, churn / 2, false, number));
  KVTIER_RETURN_IF_ERROR(Amplification(daemon, churn, true, number).status());
  KVTIER_ASSIGN_OR_RETURN(const double churned, Amplification(daemon, churn / 4, true, number));
  fmt::print(
      "\nWrite amplification: {:.3f} under a sustained load of 256 KiB segments, and {:.3f} for\n"
      "256 KiB to 4 MiB after {} of such churn.\n",
      sustained, churned, FormatSize(churn));
  return absl::OkStatus();
}

}  // namespace

Runner DefineScale(Command command) {
  const auto options = std::make_shared<ScaleOptions>();
  command.Option("--dir", options->dir,
                 "A directory with 24 KiB free for each segment (default: $TMPDIR or /var/tmp)");
  command.Option("--segments", options->segments, 10'000, 100'000'000,
                 "The largest of three sizes");
  command.Option("--churn-mib", options->churn_mib, 256, 1 << 24,
                 "What is written before the last amplification is measured");
  return [command, options] {
    DeferInterrupts();
    return command.Finish(MeasureScale(*options));
  };
}

}  // namespace kvtier::bench
