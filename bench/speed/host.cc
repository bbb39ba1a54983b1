// The ratios of transfers between host memory and the tiers.
#include <cstring>
#include <future>
#include <numeric>
#include <random>

#include "base/errors.h"
#include "base/size_text.h"
#include "bench/harness/payload.h"
#include "bench/harness/statistics.h"
#include "bench/harness/worker.h"
#include "bench/speed/plain_copy.h"
#include "bench/speed/speed.h"
#include "daemon/telemetry/meter.h"
#include "storage/ssd/directory.h"

namespace kvtier::bench {
namespace {

constexpr Bytes kWarmHit = kLargestSpeedSegment;

// How a segment lies in the worker's memory: in each plane, it has some blocks.
struct Paging {
  Bytes piece() const { return segment / (uint64_t{planes} * blocks); }

  Bytes segment;
  uint32_t planes = 1;
  uint32_t blocks = 1;
};
// The last is how vLLM keeps 256 tokens of Llama 3.1 8B: K and V of 32 layers, in 16-token blocks.
constexpr std::array<Paging, 3> kPagings = {
    {{MiB(1)}, {kLargestSpeedSegment}, {kLargestSpeedSegment, 64, 16}}};

// The host measurements for one paging. The worker has one prompt at a time, the prefix, whose
// segments fill the region's blocks in random order.
class HostRig {
 public:
  // `region` is the worker's memory; `other` stands in for the arena in the baselines.
  HostRig(TempDir dir, const Paging& paging, const SharedMemory& region, SharedMemory other)
      : segment_(paging.segment),
        piece_(paging.piece()),
        prefix_(region.bytes().size()),
        other_(std::move(other)),
        own_{std::move(dir),
             region,
             Tokens(256),
             {static_cast<uint32_t>(prefix_ / segment_ * paging.blocks)}} {
    for (uint32_t plane = 0; plane < paging.planes; ++plane) {
      own_.layout.planes.push_back(
          {.offset = prefix_ / paging.planes * plane, .block_stride = piece_, .run = piece_});
    }
    std::vector<uint32_t> blocks(own_.layout.block_count);
    std::iota(blocks.begin(), blocks.end(), 0);
    std::shuffle(blocks.begin(), blocks.end(), std::minstd_rand());
    for (auto next = blocks.begin(); next != blocks.end(); next += paging.blocks) {
      placements_.push_back({.position = static_cast<uint32_t>(placements_.size()),
                             .footprint = {.blocks = {next, next + paging.blocks}}});
    }
  }

  absl::Status Measure(const SpeedOptions& options, SpeedReport& report) {
    const auto compare = [&](std::string_view name, Measurement ours, Measurement baseline) {
      const bool is_cost = name == kTelemetry || name == kWarmUnderWrites;
      if (!options.Wants(name)) return absl::OkStatus();
      return report.Add({.name = std::string(name),
                         .segment = segment_,
                         .is_latency = is_cost,
                         .is_cost = is_cost,
                         .variant = piece_ == segment_ ? "" : FormatSize(piece_) + " pages"},
                        ours, baseline);
    };
    const auto compare_with_copy = [&](std::string_view name, Measurement ours, bool to_worker) {
      if (!options.Wants(name)) return absl::OkStatus();
      const std::vector<PlainPiece> pieces = PlainPieces(placements_.size(), to_worker);
      const CopyRoutine& routine = FastestRoutineFor(pieces);
      absl::Status status = compare(name, ours, [&] {
        return TimeIt(nullptr, [&] {
          CopyPlainly(pieces, routine);
          return absl::OkStatus();
        });
      });
      report.comparisons.back().note = fmt::format("the best copy is {}", routine.name);
      return status;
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
    KVTIER_RETURN_IF_ERROR(compare_with_copy(
        kPublish, [&] { return Publish(); }, /*to_worker=*/false));
    KVTIER_RETURN_IF_ERROR(Publish().status());
    const auto restore = [&] { return Restore(Tier::kRam); };
    KVTIER_RETURN_IF_ERROR(compare_with_copy(kRamRestore, restore, /*to_worker=*/true));
    KVTIER_RETURN_IF_ERROR(compare(
        kTelemetry, [&] { return MeterOneRestore(); }, restore));
    if (!options.Wants(kWarmUnderWrites)) return absl::OkStatus();
    warm_ = NumberedChain(chains_, kWarmHit / segment_);
    KVTIER_RETURN_IF_ERROR(compare(
        kWarmUnderWrites, [&] { return WarmHitsUnderWrites(options.steps); },
        [&] { return CopiesUnderWrites(options.steps); }));
    KVTIER_ASSIGN_OR_RETURN(report.comparisons.back().note, DescribeWarmHits(options.steps));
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
    for (const Placement& placement : placements_) {
      uint64_t part = 0;
      for (const std::span<std::byte> piece : PiecesOf(placement))
        FillPayload(KeySpan(keys_)[placement.position], part++, piece);
    }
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
      uint64_t part = 0;
      for (const std::span<std::byte> piece : PiecesOf(placement)) {
        if (!IsPayload(keys[placement.position], part++, piece))
          return Error(Code::kDataLoss, "segment {} was not restored right", placement.position);
      }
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

  // Makes hits back to back for as long as `write` runs on another thread.
  static absl::Status HitDuring(absl::FunctionRef<absl::Status()> write,
                                absl::FunctionRef<absl::Status()> hit, Hits& hits) {
    const CpuTicks before = CpuTicks::Now();
    std::future<absl::Status> written = std::async(std::launch::async, write);
    do {
      const Time start = Clock::now();
      KVTIER_RETURN_IF_ERROR(hit());
      hits.seconds.push_back(Seconds(Clock::now() - start));
    } while (written.wait_for(Duration()) != std::future_status::ready);
    hits.ticks += CpuTicks::Now() - before;
    return written.get();
  }

  // A hit counts if it begins between the end of a publish and the end of its flush.
  absl::StatusOr<Sample> WarmHitsUnderWrites(size_t least_hits) {
    Hits hits;
    while (hits.seconds.size() < least_hits) {
      KVTIER_RETURN_IF_ERROR(CheckInterrupt());
      MakeFreshPrefix();
      KVTIER_ASSIGN_OR_RETURN(const Bytes before, SsdWritten());
      KVTIER_RETURN_IF_ERROR(Store());
      const Time start = Clock::now();
      KVTIER_RETURN_IF_ERROR(
          HitDuring([&] { return Flush(); }, [&] { return Load(warm_, Tier::kRam); }, hits));
      persist_seconds_.push_back(Seconds(Clock::now() - start));
      KVTIER_RETURN_IF_ERROR(CheckRestored(warm_));
      KVTIER_RETURN_IF_ERROR(CheckPrefixWritten(before));
    }
    return hits.P99();
  }

  // The control: the daemon is idle, and the disk is written at the rate that the daemon last had.
  absl::StatusOr<Sample> CopiesUnderWrites(size_t least_hits) {
    const std::vector<PlainPiece> pieces = PlainPieces(warm_.size(), /*to_worker=*/true);
    const auto copy = [&] {
      CopyPlainly(pieces, CopyRoutines().front());
      return absl::OkStatus();
    };
    const auto write = [&] {
      return TransferDirectly(own_.dir / "baseline", other_.bytes(), /*write=*/true,
                              FromSeconds(persist_seconds_.back()));
    };
    FillPayload("control", 0, other_.bytes());
    Hits hits;
    while (hits.seconds.size() < least_hits) {
      KVTIER_RETURN_IF_ERROR(CheckInterrupt());
      const Time start = Clock::now();
      KVTIER_RETURN_IF_ERROR(HitDuring(write, copy, hits));
      control_seconds_.push_back(Seconds(Clock::now() - start));
    }
    return hits.P99();
  }

  // The same two p99s without writes show how much of the ratio is the price of the calls.
  absl::StatusOr<std::string> DescribeWarmHits(size_t count) {
    const std::vector<PlainPiece> pieces = PlainPieces(warm_.size(), /*to_worker=*/true);
    KVTIER_ASSIGN_OR_RETURN(const Sample hits,
                            TimeEach(count, 0.99, [&] { return Load(warm_, Tier::kRam); }));
    KVTIER_ASSIGN_OR_RETURN(const Sample copies, TimeEach(count, 0.99, [&] {
                              CopyPlainly(pieces, CopyRoutines().front());
                              return absl::OkStatus();
                            }));
    const auto rate = [&](const std::vector<double>& seconds) {
      return static_cast<double>(prefix_.count()) / Quantile(seconds, 0.5) / 1e9;
    };
    return fmt::format(
        "the SSD took {:.2f} GB/s meanwhile, and {:.2f} in the control; with the SSD idle, the "
        "p99s are {:.2f} and {:.2f} ms",
        rate(persist_seconds_), rate(control_seconds_), hits.seconds * 1e3, copies.seconds * 1e3);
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

  // The copies that move the prefix's first segments, with `other_` in the arena's place.
  std::vector<PlainPiece> PlainPieces(size_t segments, bool to_worker) const {
    std::vector<PlainPiece> pieces;
    std::byte* in_other = other_.bytes().data();
    for (const Placement& placement : std::span(placements_).first(segments)) {
      for (const std::span<std::byte> piece : PiecesOf(placement)) {
        pieces.push_back(to_worker ? PlainPiece{piece.data(), in_other, piece_}
                                   : PlainPiece{in_other, piece.data(), piece_});
        in_other += piece.size();
      }
    }
    return pieces;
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

  std::vector<std::span<std::byte>> PiecesOf(const Placement& placement) const {
    std::vector<std::span<std::byte>> pieces;
    for (const Plane& plane : own_.layout.planes) {
      for (const uint32_t block : placement.footprint.blocks)
        pieces.push_back(
            own_.memory.bytes().subspan((plane.offset + piece_ * block).count(), piece_.count()));
    }
    return pieces;
  }

  const Bytes segment_;
  const Bytes piece_;
  const Bytes prefix_;
  const SharedMemory other_;
  OwnDaemon own_;
  std::vector<Placement> placements_;
  uint64_t chains_ = 0;
  KeyChain keys_;
  KeyChain warm_;
  std::vector<double> persist_seconds_;  // Of each prefix that was written beside warm hits.
  std::vector<double> control_seconds_;
  daemon::Meter meter_{{.window = std::chrono::minutes(5)}};
};

}  // namespace

absl::Status MeasureHostSpeed(const TempDir& parent, const SpeedOptions& options,
                              SpeedReport& report) {
  KVTIER_ASSIGN_OR_RETURN(const SharedMemory region, SharedMemory::Create(report.prefix));
  KVTIER_ASSIGN_OR_RETURN(const SharedMemory other, SharedMemory::Create(report.prefix));
  std::memset(other.bytes().data(), 1, other.bytes().size());
  for (const Paging& paging : kPagings) {
    KVTIER_ASSIGN_OR_RETURN(TempDir dir, TempDir::Create(parent.path()));
    KVTIER_RETURN_IF_ERROR(HostRig(std::move(dir), paging, region, other).Measure(options, report));
  }
  return absl::OkStatus();
}

}  // namespace kvtier::bench
