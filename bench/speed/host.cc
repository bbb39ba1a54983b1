// The ratios of transfers between host memory and the tiers.
#include <atomic>
#include <cstring>
#include <future>
#include <numeric>
#include <random>

#include "base/errors.h"
#include "bench/harness/payload.h"
#include "bench/harness/statistics.h"
#include "bench/harness/worker.h"
#include "bench/speed/speed.h"
#include "daemon/telemetry/meter.h"
#include "storage/ssd/directory.h"

namespace kvtier::bench {
namespace {

constexpr Bytes kWarmHit = kLargestSpeedSegment;
constexpr std::array kSegmentSizes = {MiB(1), kLargestSpeedSegment};

// The host measurements for one segment size. The worker has one prompt at a time, the prefix,
// whose segments fill the region's blocks in random order.
class HostRig {
 public:
  // `region` is the worker's memory; `other` stands in for the arena in the baselines.
  HostRig(TempDir dir, Bytes segment, const SharedMemory& region, SharedMemory other)
      : segment_(segment),
        prefix_(region.bytes().size()),
        other_(std::move(other)),
        own_{std::move(dir),
             region,
             Tokens(256),
             {static_cast<uint32_t>(prefix_ / segment),
              {{.block_stride = segment, .run = segment}}}} {
    std::vector<uint32_t> blocks(own_.layout.block_count);
    std::iota(blocks.begin(), blocks.end(), 0);
    std::shuffle(blocks.begin(), blocks.end(), std::minstd_rand());
    for (uint32_t position = 0; position < blocks.size(); ++position)
      placements_.push_back({.position = position, .footprint = {.blocks = {blocks[position]}}});
  }

  absl::Status Measure(const SpeedOptions& options, SpeedReport& report) {
    const auto compare = [&](std::string_view name, Measurement ours, Measurement baseline) {
      const bool is_cost = name == kTelemetry || name == kWarmUnderWrites;
      if (!options.Wants(name)) return absl::OkStatus();
      return report.Add({std::string(name), segment_, /*is_latency=*/is_cost, is_cost}, ours,
                        baseline);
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
    KVTIER_RETURN_IF_ERROR(compare(
        kTelemetry, [&] { return MeterOneRestore(); }, restore));
    if (!options.Wants(kWarmUnderWrites)) return absl::OkStatus();
    warm_ = NumberedChain(chains_, kWarmHit / segment_);
    KVTIER_RETURN_IF_ERROR(compare(
        kWarmUnderWrites, [&] { return WarmHitsUnderWrites(options.steps); },
        [&] { return WarmHitsIdle(); }));
    report.comparisons.back().note =
        fmt::format("the SSD took {:.2f} GB/s meanwhile",
                    static_cast<double>(prefix_.count()) / Quantile(persist_seconds_, 0.5) / 1e9);
    return absl::OkStatus();
  }

 private:
  absl::Status Restart(Bytes ram) {
    const Bytes ssd = prefix_ + prefix_ / 8 + kWarmHit + MiB(8);
    KVTIER_RETURN_IF_ERROR(own_.Restart({"--ram", SizeFlag(ram), "--ssd", SizeFlag(ssd),
                                         "--min-free", "0", "--policy", "lru"})
                               .status());
    for (Placement& placement : placements_) placement.region = own_.region;
    return own_.running->AwaitIdle().status();
  }

  void MakeFreshPrefix() {
    keys_ = NumberedChain(++chains_, placements_.size());
    for (const Placement& placement : placements_)
      FillPayload(KeySpan(keys_)[placement.position], 0, BytesOf(placement));
  }

  absl::Status Store() { return own_.worker->Publish(keys_, placements_); }
  absl::Status Flush() const { return own_.running->admin.Flush().status(); }

  // Puts the segments of any `keys` into the blocks of the prefix's first positions.
  absl::Status Load(KeySpan keys, Tier tier) {
    const auto head = std::span(placements_).first(keys.size());
    return own_.worker->Load(keys, tier, {head.begin(), head.end()});
  }

  absl::Status CheckRestored(KeySpan keys) const {
    for (const Placement& placement : std::span(placements_).first(keys.size())) {
      if (!IsPayload(keys[placement.position], 0, BytesOf(placement)))
        return Error(Code::kDataLoss, "segment {} was not restored right", placement.position);
    }
    return absl::OkStatus();
  }

  // Into a full tier, so it includes evicting the prefix before.
  absl::StatusOr<Sample> Persist() {
    MakeFreshPrefix();
    KVTIER_ASSIGN_OR_RETURN(const Bytes before, SsdWritten());
    KVTIER_ASSIGN_OR_RETURN(const Sample sample, TimeIt(&own_.running->process, [&] {
                              KVTIER_RETURN_IF_ERROR(Store());
                              return Flush();
                            }));
    KVTIER_RETURN_IF_ERROR(CheckPrefixWritten(before));
    return sample;
  }

  absl::StatusOr<Bytes> SsdWritten() const {
    KVTIER_ASSIGN_OR_RETURN(const v1::StatusReply status, own_.running->admin.Status());
    return SegmentBytesWritten(status);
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
      KVTIER_RETURN_IF_ERROR(Load(warm_, Tier::kRam));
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
      KVTIER_RETURN_IF_ERROR(Store());
      std::atomic<bool> writing = true;
      std::future<absl::Status> flushed = std::async(std::launch::async, [&] {
        absl::Status status = Flush();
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

  // The writes to the SSD are not timed.
  absl::StatusOr<Sample> Publish() {
    MakeFreshPrefix();
    absl::StatusOr<Sample> sample = TimeIt(&own_.running->process, [&] { return Store(); });
    KVTIER_RETURN_IF_ERROR(Flush());
    return sample;
  }

  absl::StatusOr<Sample> Restore(Tier tier) {
    std::memset(own_.memory.bytes().data(), 0, prefix_.count());
    KVTIER_ASSIGN_OR_RETURN(const Sample sample,
                            TimeIt(&own_.running->process, [&] { return Load(keys_, tier); }));
    KVTIER_RETURN_IF_ERROR(CheckRestored(keys_));
    return sample;
  }

  absl::StatusOr<Sample> Memcpy(bool to_worker) {
    return TimeIt(nullptr, [&] {
      for (const Placement& placement : placements_) {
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
    const std::string path = own_.dir / "ssd" + "/" + kDataFileName;
    return TimeIt(nullptr, [&] { return TransferDirectly(path, other_.bytes(), /*write=*/false); });
  }

  // From the same kind of bytes, in case the disk compresses.
  absl::StatusOr<Sample> DirectWrite() {
    MakeFreshPrefix();
    return TimeIt(nullptr, [&] {
      return TransferDirectly(own_.dir / "baseline", own_.memory.bytes(), /*write=*/true);
    });
  }

  std::span<std::byte> BytesOf(const Placement& placement) const {
    return own_.memory.bytes().subspan((segment_ * placement.footprint.blocks.front()).count(),
                                       segment_.count());
  }

  const Bytes segment_;
  const Bytes prefix_;
  const SharedMemory other_;
  OwnDaemon own_;
  std::vector<Placement> placements_;
  uint64_t chains_ = 0;
  KeyChain keys_;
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
