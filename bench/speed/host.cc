// The ratios of transfers between host memory and the tiers.
#include <atomic>
#include <cstring>
#include <future>

#include "base/errors.h"
#include "bench/harness/payload.h"
#include "bench/harness/statistics.h"
#include "bench/speed/direct_io.h"
#include "bench/speed/speed.h"
#include "bench/speed/worker.h"
#include "daemon/telemetry/meter.h"
#include "storage/ssd/directory.h"

namespace kvtier::bench {
namespace {

constexpr Bytes kWarmHit = kLargestSpeedSegment;
constexpr std::array kSegmentSizes = {MiB(1), kLargestSpeedSegment};

// The host measurements for one segment size.
class HostRig {
 public:
  // `region` is the worker's memory; `other` stands in for the arena in the baselines.
  HostRig(TempDir dir, Bytes segment, SharedMemory region, SharedMemory other)
      : dir_(std::move(dir)),
        segment_(segment),
        prefix_(region.bytes().size()),
        memory_(std::move(region)),
        other_(std::move(other)),
        worker_(
            dir_ / "run", {memory_.buffer()},
            {static_cast<uint32_t>(prefix_ / segment), {{.block_stride = segment, .run = segment}}},
            1) {}

  absl::Status Measure(const SpeedOptions& options, SpeedReport& report) {
    const auto compare = [&](std::string_view name, Measurement ours, Measurement baseline) {
      return options.Wants(name) ? report.Add(std::string(name), segment_, ours, baseline)
                                 : absl::OkStatus();
    };
    // First, while the prefix lies at the start of the file, where the baseline reads.
    KVTIER_RETURN_IF_ERROR(Restart(prefix_));
    KVTIER_RETURN_IF_ERROR(Publish().status());
    const auto restore_after_restart = [&]() -> absl::StatusOr<Sample> {
      KVTIER_RETURN_IF_ERROR(Restart(prefix_));
      return Restore(Tier::kSsd);
    };
    KVTIER_RETURN_IF_ERROR(
        compare(kSsdRestore, restore_after_restart, [&] { return DirectRead(); }));

    KVTIER_RETURN_IF_ERROR(Restart(prefix_ * 2));
    KVTIER_RETURN_IF_ERROR(compare(
        kSsdPersist, [&] { return Persist(); }, [&] { return DirectWrite(); }));
    KVTIER_RETURN_IF_ERROR(compare(
        kPublish, [&] { return Publish(); }, [&] { return Memcpy(/*to_worker=*/false); }));
    KVTIER_RETURN_IF_ERROR(Publish().status());
    const auto restore = [&] { return Restore(Tier::kRam); };
    KVTIER_RETURN_IF_ERROR(
        compare(kRamRestore, restore, [&] { return Memcpy(/*to_worker=*/true); }));
    if (options.Wants(kTelemetry)) {
      KVTIER_RETURN_IF_ERROR(compare(kTelemetry, restore, [&] { return MeterOneRestore(); }));
      report.comparisons.back().is_latency = true;
      report.comparisons.back().is_cost = true;
    }
    if (!options.Wants(kWarmUnderWrites)) return absl::OkStatus();
    warm_ = {std::string(worker_.keys().First(kWarmHit / segment_).packed),
             worker_.keys().key_bytes};
    KVTIER_RETURN_IF_ERROR(report.AddCost(
        std::string(kWarmUnderWrites), segment_, [&] { return WarmHitsUnderWrites(options.steps); },
        [&] { return WarmHitsIdle(); }));
    report.comparisons.back().note =
        fmt::format("the SSD took {:.2f} GB/s meanwhile",
                    static_cast<double>(prefix_.count()) / Quantile(persist_seconds_, 0.5) / 1e9);
    return absl::OkStatus();
  }

 private:
  absl::Status Restart(Bytes ram) {
    return worker_.Restart(
        ram, {"--ssd-dir", dir_ / "ssd", "--ssd",
              SizeFlag(prefix_ + prefix_ / 8 + kWarmHit + MiB(8)), "--min-free", "0"});
  }

  void MakeFreshPrefix() {
    worker_.UseFreshKeys();
    for (const Placement& placement : worker_.placements())
      FillPayload(worker_.keys()[placement.position], 0, BytesOf(placement));
  }

  absl::Status CheckRestored(KeySpan keys) const {
    for (const Placement& placement : std::span(worker_.placements()).first(keys.size())) {
      if (!IsPayload(keys[placement.position], 0, BytesOf(placement)))
        return Error(Code::kDataLoss, "segment {} was not restored right", placement.position);
    }
    return absl::OkStatus();
  }

  // Into a full tier, so it includes evicting the prefix before.
  absl::StatusOr<Sample> Persist() {
    MakeFreshPrefix();
    KVTIER_ASSIGN_OR_RETURN(const Bytes before, SsdWritten());
    KVTIER_ASSIGN_OR_RETURN(const Sample sample, TimeIt(&worker_.daemon().process, [&] {
                              return worker_.Publish().status();
                            }));
    KVTIER_RETURN_IF_ERROR(CheckPrefixWritten(before));
    return sample;
  }

  absl::StatusOr<Bytes> SsdWritten() const {
    KVTIER_ASSIGN_OR_RETURN(const v1::StatusReply status, worker_.daemon().admin.Status());
    return Bytes(TierIn(status, Tier::kSsd).written_bytes() - status.ssd().index_written_bytes());
  }

  absl::Status CheckPrefixWritten(Bytes before) const {
    KVTIER_ASSIGN_OR_RETURN(const Bytes after, SsdWritten());
    return after - before >= prefix_ ? absl::OkStatus()
                                     : absl::InternalError("the SSD did not take all the prefix");
  }

  struct Hits {
    Sample P99() const { return {.seconds = Quantile(seconds, 0.99), .ticks = ticks}; }

    std::vector<double> seconds;
    CpuTicks ticks;
  };

  // Restores the warm prefix back to back.
  absl::Status HitWhile(absl::FunctionRef<bool()> go_on, Hits& hits) {
    const CpuTicks before = CpuTicks::Now();
    do {
      const Time start = Clock::now();
      KVTIER_RETURN_IF_ERROR(worker_.Load(warm_, Tier::kRam));
      hits.seconds.push_back(Seconds(Clock::now() - start));
    } while (go_on());
    hits.ticks += CpuTicks::Now() - before;
    return CheckRestored(warm_);
  }

  // A hit counts if it begins between the end of a publish and the end of its flush.
  absl::StatusOr<Sample> WarmHitsUnderWrites(size_t least_hits) {
    Hits hits;
    while (hits.seconds.size() < least_hits) {
      KVTIER_RETURN_IF_ERROR(CheckInterrupt());
      MakeFreshPrefix();
      KVTIER_ASSIGN_OR_RETURN(const Bytes before, SsdWritten());
      const Time start = Clock::now();
      KVTIER_RETURN_IF_ERROR(worker_.Store());
      std::atomic<bool> writing = true;
      std::future<absl::Status> flushed = std::async(std::launch::async, [&] {
        absl::Status status = worker_.daemon().admin.Flush().status();
        writing = false;
        return status;
      });
      KVTIER_RETURN_IF_ERROR(HitWhile([&] { return writing.load(); }, hits));
      KVTIER_RETURN_IF_ERROR(flushed.get());
      persist_seconds_.push_back(Seconds(Clock::now() - start));
      KVTIER_RETURN_IF_ERROR(CheckPrefixWritten(before));
    }
    hits_ = hits.seconds.size();
    return hits.P99();
  }

  absl::StatusOr<Sample> WarmHitsIdle() {
    Hits hits;
    KVTIER_RETURN_IF_ERROR(HitWhile([&] { return hits.seconds.size() < hits_; }, hits));
    return hits.P99();
  }

  absl::StatusOr<Sample> Publish() {
    MakeFreshPrefix();
    return worker_.Publish();
  }

  absl::StatusOr<Sample> Restore(Tier tier) {
    std::memset(memory_.bytes().data(), 0, prefix_.count());
    KVTIER_ASSIGN_OR_RETURN(const Sample sample,
                            worker_.Restore(tier, {.timeout = std::chrono::minutes(5)}));
    KVTIER_RETURN_IF_ERROR(CheckRestored(worker_.keys()));
    return sample;
  }

  absl::StatusOr<Sample> Memcpy(bool to_worker) {
    return TimeIt(nullptr, [&] {
      for (const Placement& placement : worker_.placements()) {
        std::byte* in_region = BytesOf(placement).data();
        std::byte* in_other = other_.bytes().data() + (segment_ * placement.position).count();
        std::memcpy(to_worker ? in_region : in_other, to_worker ? in_other : in_region,
                    segment_.count());
      }
      return absl::OkStatus();
    });
  }

  // The daemon's metering of one restore, by the same code but alone on one thread. It is an upper
  // bound: every 2 MiB slice is metered here as if it were a batch of its own.
  absl::StatusOr<Sample> MeterOneRestore() {
    return TimeIt(nullptr, [&] {
      meter_.RecordPhase(Phase::kLookup, Clock::now() - Clock::now());
      for (Bytes done; done < prefix_; done += MiB(2)) {
        const Time ordered = Clock::now();
        const auto ticket = meter_.Begin({{.from = Tier::kRam, .bytes = MiB(2), .since = ordered}});
        daemon::Completion completion{.host = Clock::now() - Clock::now(), .copied = true};
        completion.phases.Add(Phase::kQueue, Clock::now() - ordered);
        completion.phases.Add(Phase::kImport, completion.host);
        meter_.End(ticket, completion, Clock::now());
      }
      return absl::OkStatus();
    });
  }

  absl::StatusOr<Sample> DirectRead() {
    return TimeIt(nullptr,
                  [&] { return ReadDirectly(dir_ / "ssd" + "/" + kDataFileName, other_.bytes()); });
  }

  // From the same kind of bytes, in case the disk compresses.
  absl::StatusOr<Sample> DirectWrite() {
    MakeFreshPrefix();
    return TimeIt(nullptr, [&] { return WriteDirectly(dir_ / "baseline", memory_.bytes()); });
  }

  std::span<std::byte> BytesOf(const Placement& placement) const {
    return memory_.bytes().subspan((segment_ * placement.footprint.blocks.front()).count(),
                                   segment_.count());
  }

  const TempDir dir_;
  const Bytes segment_;
  const Bytes prefix_;
  const SharedMemory memory_;
  const SharedMemory other_;
  SpeedWorker worker_;
  KeyChain warm_;
  std::vector<double> persist_seconds_;  // Of each prefix that was written beside warm hits.
  size_t hits_ = 0;                      // In the last run under writes.
  daemon::Meter meter_{{.window = std::chrono::minutes(5)}};
};

}  // namespace

absl::Status MeasureHostSpeed(const TempDir& parent, const SpeedOptions& options,
                              SpeedReport& report) {
  KVTIER_ASSIGN_OR_RETURN(const SharedMemory region, SharedMemory::Create(report.prefix));
  KVTIER_ASSIGN_OR_RETURN(const SharedMemory other, SharedMemory::Create(report.prefix));
  std::memset(other.bytes().data(), 1, other.bytes().size());
  for (const Bytes segment : kSegmentSizes) {
    KVTIER_ASSIGN_OR_RETURN(TempDir dir, TempDir::Create(parent.path()));
    KVTIER_RETURN_IF_ERROR(
        HostRig(std::move(dir), segment, region, other).Measure(options, report));
  }
  return absl::OkStatus();
}

}  // namespace kvtier::bench
