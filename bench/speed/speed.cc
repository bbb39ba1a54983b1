#include "bench/speed/speed.h"

#include <fmt/format.h>

#include <algorithm>

#include "base/errors.h"
#include "base/size_text.h"
#include "base/text.h"
#include "gpu/device.h"

namespace kvtier::bench {

absl::Status SpeedReport::Add(std::string name, Bytes segment, Measurement ours,
                              Measurement baseline) {
  KVTIER_ASSIGN_OR_RETURN(comparisons.emplace_back(),
                          Compare(std::move(name), segment, pairs, ours, baseline));
  return absl::OkStatus();
}

absl::Status SpeedReport::AddCost(std::string name, Bytes segment, Measurement ours,
                                  Measurement baseline) {
  KVTIER_RETURN_IF_ERROR(Add(std::move(name), segment, ours, baseline));
  Comparison& added = comparisons.back();
  for (double& ratio : added.ratios) ratio = 1 / ratio;
  std::ranges::reverse(added.ratios);
  added.ratio = 1 / added.ratio;
  added.is_cost = true;
  added.is_latency = true;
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
  if (!transfers && !options.Wants(kProbe) && options.only != "gpu") {
    return Invalid("--only {} is not one of host, gpu, {}, {}", Quoted(options.only), kProbe,
                   fmt::join(kTransferRatios, ", "));
  }
  KVTIER_ASSIGN_OR_RETURN(const TempDir dir, TempDir::Create(options.dir));
  SpeedReport report{options.prefix, options.pairs};
  if (transfers) KVTIER_RETURN_IF_ERROR(MeasureHostSpeed(dir, options, report));
  if (options.Wants(kProbe)) KVTIER_RETURN_IF_ERROR(MeasureProbeSpeed(dir, options, report));
  if (!options.only.empty() && options.only != "gpu") return report;
  if (const absl::Status found = gpu::Device::All().status(); !found.ok() && options.only.empty()) {
    report.not_measured = fmt::format("the GPU ratios: {}", Message(found));
    return report;
  }
  KVTIER_RETURN_IF_ERROR(MeasureGpuSpeed(dir, options, report));
  return report;
}

}  // namespace kvtier::bench
