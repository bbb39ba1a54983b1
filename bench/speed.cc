#include "bench/speed.h"

#include <algorithm>
#include <cstring>

#include "base/errors.h"
#include "base/size_text.h"
#include "base/text.h"
#include "bench/direct_reads.h"
#include "bench/payload.h"
#include "bench/speed_worker.h"
#include "bench/temp_dir.h"
#include "daemon/telemetry/meter.h"
#include "gpu/device.h"
#include "storage/ssd/directories.h"

namespace kvtier::bench {
namespace {

constexpr std::array kSegmentSizes = {MiB(1), MiB(32)};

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

  absl::Status Measure(SpeedReport& report) {
    // First, while the prefix lies at the start of the file, where the baseline reads.
    KVTIER_RETURN_IF_ERROR(Restart(prefix_));
    KVTIER_RETURN_IF_ERROR(Publish().status());
    const auto restore_after_restart = [&]() -> absl::StatusOr<Sample> {
      KVTIER_RETURN_IF_ERROR(Restart(prefix_));
      return Restore(Tier::kSsd);
    };
    KVTIER_RETURN_IF_ERROR(report.Add("ssd_restore_vs_direct_read", segment_, restore_after_restart,
                                      [&] { return DirectRead(); }));

    KVTIER_RETURN_IF_ERROR(Restart(prefix_ * 2));
    KVTIER_RETURN_IF_ERROR(report.Add(
        "publish_vs_memcpy", segment_, [&] { return Publish(); },
        [&] { return Memcpy(/*to_worker=*/false); }));
    const auto restore = [&] { return Restore(Tier::kRam); };
    KVTIER_RETURN_IF_ERROR(report.Add("ram_restore_vs_memcpy", segment_, restore,
                                      [&] { return Memcpy(/*to_worker=*/true); }));
    KVTIER_RETURN_IF_ERROR(report.Add("telemetry_share_of_restore", segment_, restore,
                                      [&] { return MeterOneRestore(); }));
    report.comparisons.back().is_latency = true;
    report.comparisons.back().is_cost = true;
    return absl::OkStatus();
  }

 private:
  absl::Status Restart(Bytes ram) {
    return worker_.Restart(ram, {"--ssd-dir", dir_ / "ssd", "--ssd",
                                 SizeFlag(prefix_ + prefix_ / 8 + MiB(8)), "--min-free", "0"});
  }

  absl::StatusOr<Sample> Publish() {
    worker_.UseFreshKeys();
    for (const Placement& placement : worker_.placements())
      FillPayload(worker_.keys()[placement.position], 0, BytesOf(placement));
    return worker_.Publish();
  }

  absl::StatusOr<Sample> Restore(Tier tier) {
    std::memset(memory_.bytes().data(), 0, prefix_.count());
    KVTIER_ASSIGN_OR_RETURN(const Sample sample,
                            worker_.Restore(tier, {.timeout = std::chrono::minutes(5)}));
    for (const Placement& placement : worker_.placements()) {
      if (!IsPayload(worker_.keys()[placement.position], 0, BytesOf(placement)))
        return Error(Code::kDataLoss, "segment {} was not restored right", placement.position);
    }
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
  daemon::Meter meter_{{.window = std::chrono::minutes(5)}};
};

absl::Status MeasureHostSpeed(const TempDir& parent, SpeedReport& report) {
  KVTIER_ASSIGN_OR_RETURN(const SharedMemory region, SharedMemory::Create(report.prefix));
  KVTIER_ASSIGN_OR_RETURN(const SharedMemory other, SharedMemory::Create(report.prefix));
  std::memset(other.bytes().data(), 1, other.bytes().size());
  for (const Bytes segment : kSegmentSizes) {
    KVTIER_ASSIGN_OR_RETURN(TempDir dir, TempDir::Create(parent.path()));
    KVTIER_RETURN_IF_ERROR(HostRig(std::move(dir), segment, region, other).Measure(report));
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status SpeedReport::Add(std::string name, Bytes segment, Measurement ours,
                              Measurement baseline) {
  KVTIER_ASSIGN_OR_RETURN(comparisons.emplace_back(),
                          Compare(std::move(name), segment, pairs, ours, baseline));
  return absl::OkStatus();
}

std::map<std::string, double> SpeedReport::Ratios() const {
  std::map<std::string, double> worst;
  for (const Comparison& comparison : comparisons) {
    double& ratio = worst.emplace(comparison.name, comparison.ratio).first->second;
    ratio =
        comparison.is_cost ? std::max(ratio, comparison.ratio) : std::min(ratio, comparison.ratio);
  }
  return worst;
}

absl::StatusOr<SpeedReport> MeasureSpeed(const SpeedOptions& options) {
  if (options.prefix == Bytes(0) || options.prefix % kSegmentSizes.back() != Bytes(0)) {
    return Invalid("--prefix {} must be a multiple of {}", FormatSize(options.prefix),
                   FormatSize(kSegmentSizes.back()));
  }
  if (options.weights == Bytes(0) || options.weights % MiB(1) != Bytes(0))
    return Invalid("--weights {} must be a multiple of 1 MiB", FormatSize(options.weights));
  if (!options.only.empty() && options.only != "host" && options.only != "gpu")
    return Invalid("--only {} is neither host nor gpu", Quoted(options.only));
  KVTIER_ASSIGN_OR_RETURN(const TempDir dir, TempDir::Create(options.dir));
  SpeedReport report{options.prefix, options.pairs};
  if (options.only != "gpu") KVTIER_RETURN_IF_ERROR(MeasureHostSpeed(dir, report));
  if (options.only == "host") return report;
  if (const absl::Status found = gpu::Device::All().status(); !found.ok() && options.only.empty()) {
    report.not_measured = fmt::format("the GPU ratios: {}", Message(found));
    return report;
  }
  KVTIER_RETURN_IF_ERROR(MeasureGpuSpeed(dir / "run", options, report));
  return report;
}

}  // namespace kvtier::bench
