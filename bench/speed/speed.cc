#include "bench/speed/speed.h"

#include <fmt/format.h>

#include <algorithm>

#include "base/errors.h"
#include "base/size_text.h"
#include "base/text.h"
#include "bench/commands.h"
#include "gpu/device.h"

namespace kvtier::bench {
namespace {

absl::StatusOr<SpeedReport> MeasureSpeed(const SpeedOptions& options) {
  if (options.prefix == Bytes(0) || options.prefix % kLargestSpeedSegment != Bytes(0)) {
    return Invalid("--prefix {} must be a multiple of {}", FormatSize(options.prefix),
                   FormatSize(kLargestSpeedSegment));
  }
  if (options.weights == Bytes(0) || options.weights % MiB(1) != Bytes(0))
    return Invalid("--weights {} must be a multiple of 1 MiB", FormatSize(options.weights));
  constexpr std::array kTransferRatios = {kRamRestore, kPublish,         kSsdRestore,
                                          kSsdPersist, kWarmUnderWrites, kTelemetry};
  const bool transfers = std::ranges::any_of(
      kTransferRatios, [&](std::string_view name) { return options.Wants(name); });
  if (!transfers && !options.Wants(kProbe) && !options.Wants(kManyWorkers) &&
      options.only != "gpu" && options.only != kBesideFlood) {
    return Invalid("--only {} is not one of host, gpu, {}, {}, {}, {}", Quoted(options.only),
                   kProbe, kManyWorkers, kBesideFlood, fmt::join(kTransferRatios, ", "));
  }
  KVTIER_ASSIGN_OR_RETURN(const TempDir dir, TempDir::Create(options.dir));
  SpeedReport report{options.prefix, options.pairs};
  if (transfers) KVTIER_RETURN_IF_ERROR(MeasureHostSpeed(dir, options, report));
  if (options.Wants(kManyWorkers)) KVTIER_RETURN_IF_ERROR(MeasureManyWorkers(dir, options, report));
  if (options.Wants(kProbe)) KVTIER_RETURN_IF_ERROR(MeasureProbeSpeed(dir, options, report));
  if (options.only == kBesideFlood) KVTIER_RETURN_IF_ERROR(MeasureFlood(dir, options, report));
  if (!options.only.empty() && options.only != "gpu") return report;
  if (const absl::Status found = gpu::Device::All().status(); !found.ok() && options.only.empty()) {
    report.not_measured = fmt::format("the GPU ratios: {}", Message(found));
    return report;
  }
  KVTIER_RETURN_IF_ERROR(MeasureGpuSpeed(dir, options, report));
  return report;
}

}  // namespace

Runner DefineSpeed(Command command) {
  const auto options = std::make_shared<SpeedOptions>();
  command.Option("--dir", options->dir,
                 "A directory on the disk to measure (default: $TMPDIR or /var/tmp)");
  command.Option("--prefix", options->prefix,
                 "Size of the prefix; it takes four times as much memory");
  command.Option("--only", options->only,
                 "host, gpu, or one host ratio by name (default: all that can run)");
  command.Option("--weights", options->weights,
                 "The most that the GPU neighbour streams in one decode step");
  command.Option("--steps", options->steps, 1, 100000,
                 "The fewest decode steps, warm hits or probes for one figure");
  command.Option("--pairs", options->pairs, 1, 1000, "Pairs of runs for each ratio");
  command.Flag("--json", options->json, "Print JSON");
  return [command, options] {
    DeferInterrupts();
    const absl::StatusOr<SpeedReport> report = MeasureSpeed(*options);
    if (report.ok()) fmt::print("{}", options->json ? ToJson(*report) : ToText(*report));
    return command.Finish(report.status());
  };
}

}  // namespace kvtier::bench
