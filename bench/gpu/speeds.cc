#include <future>

#include "base/errors.h"
#include "bench/gpu/checks.h"
#include "bench/speed/speed.h"

namespace kvtier::bench {
namespace {

using Work = absl::FunctionRef<absl::Status()>;

Bytes TimedRam(const GpuOptions& options) { return options.prefix * 2; }

// An engine whose prompt is stored, and whose daemon has nothing left to do in the background.
struct Subject {
  absl::Status Start() {
    KVTIER_ASSIGN_OR_RETURN(engine, Engine::Create(rig.runtime_dir(), rig.device(),
                                                   rig.setup().allocation, options.prefix, piece));
    KVTIER_RETURN_IF_ERROR(engine->Store(prompt));
    KVTIER_ASSIGN_OR_RETURN(path, rig.ConfirmPath(*engine, piece));
    return rig.AwaitStatus("the daemon has not touched and pinned all of its RAM tier",
                           [&](const v1::StatusReply& status) {
                             return TimedRam(options).count() ==
                                    (path.path() == "host" ? status.arena_touched_bytes()
                                                           : status.arena_pinned_bytes());
                           });
  }

  // Adds the row for `speed`, and the same as a figure. `speed` names dma's rows without a suffix.
  absl::Status Add(const std::string& measure, Comparison row, Measurement ours,
                   Measurement baseline) const {
    const std::string& copy = rig.setup().copy;
    if (copy != "dma") row.name += "_" + copy;
    row.segment = engine->cache().segment();
    KVTIER_RETURN_IF_ERROR(Compare(row, options.pairs, ours, baseline));
    speeds.comparisons.push_back(row);
    speeds.figures.push_back(
        {measure, copy, path.path(), piece.count(), row.FigureOf(row.ours, options.prefix),
         row.FigureOf(row.baseline, options.prefix), row.is_latency ? 1 / row.ratio : row.ratio});
    return absl::OkStatus();
  }

  absl::Status CompareWithLargeCopy(const std::string& measure, bool to_device, Work work) const {
    KVTIER_RETURN_IF_ERROR(engine->cache().Drain());
    const auto large_copy = [&] { return engine->cache().OneLargeCopy(to_device); };
    return Add(
        measure, {fmt::format("gpu_{}_vs_pinned_copy", measure)},
        [&] { return TimeIt(&rig.daemon().process, work); },
        [&] { return TimeIt(nullptr, large_copy); });
  }

  const Rig& rig;
  const GpuOptions& options;
  GpuSpeeds& speeds;
  Bytes piece = kUsualPiece;
  Prompt prompt;
  std::unique_ptr<Engine> engine;
  v1::GpuPath path;
};

absl::StatusOr<Sample> During(Work restore, Measurement decode) {
  std::stop_source stop;
  auto restores = std::async(std::launch::async, [&] {
    absl::Status status;
    while (status.ok() && !stop.stop_requested()) status = restore();
    return status;
  });
  absl::StatusOr<Sample> p99 = decode();
  stop.request_stop();
  KVTIER_RETURN_IF_ERROR(restores.get());
  return p99;
}

}  // namespace

absl::Status MeasureCopies(Rig& rig, const GpuOptions& options, std::span<const Bytes> pieces,
                           GpuSpeeds& speeds) {
  KVTIER_RETURN_IF_ERROR(rig.StartDaemon(TimedRam(options)));
  for (const Bytes piece : pieces) {
    Subject subject{rig, options, speeds, piece};
    KVTIER_RETURN_IF_ERROR(subject.Start());
    Engine& engine = *subject.engine;
    KVTIER_RETURN_IF_ERROR(subject.CompareWithLargeCopy("publish", /*to_device=*/false, [&] {
      ++subject.prompt.number;
      return engine.Publish(subject.prompt);
    }));
    KVTIER_RETURN_IF_ERROR(subject.CompareWithLargeCopy(
        "restore", /*to_device=*/true, [&] { return engine.Load(subject.prompt, Tier::kRam); }));
    if (piece == kUsualPiece) {
      KVTIER_RETURN_IF_ERROR(subject.CompareWithLargeCopy("layered", /*to_device=*/true, [&] {
        return engine.Load(subject.prompt, Tier::kRam, /*by_layer=*/true);
      }));
    }
    KVTIER_RETURN_IF_ERROR(engine.Restore(subject.prompt, Tier::kRam));
  }
  return absl::OkStatus();
}

absl::Status MeasureGpuTier(Rig& rig, const GpuOptions& options, GpuSpeeds& speeds) {
  KVTIER_RETURN_IF_ERROR(rig.StartDaemon(
      TimedRam(options), {"--gpu", SizeFlag(options.prefix), "--gpu-device", rig.device().uuid()}));
  Subject subject{rig, options, speeds};
  KVTIER_RETURN_IF_ERROR(subject.Start());
  Engine& engine = *subject.engine;
  KVTIER_RETURN_IF_ERROR(Promote(engine, subject.prompt));
  KVTIER_RETURN_IF_ERROR(subject.CompareWithLargeCopy(
      "tier", /*to_device=*/true, [&] { return engine.Load(subject.prompt, Tier::kGpu); }));
  return engine.Restore(subject.prompt, Tier::kGpu);
}

absl::Status MeasureNeighbour(Rig& rig, const GpuOptions& options, GpuSpeeds& speeds) {
  KVTIER_RETURN_IF_ERROR(rig.StartDaemon(TimedRam(options)));
  Subject subject{rig, options, speeds};
  KVTIER_RETURN_IF_ERROR(subject.Start());
  KVTIER_ASSIGN_OR_RETURN(const auto step, MakeDecodeStep(rig.device(), options.weights));
  const auto decode = [&] { return TimeEach(options.steps, 0.99, step); };
  const auto restore = [&] { return subject.engine->Load(subject.prompt, Tier::kRam); };
  KVTIER_RETURN_IF_ERROR(subject.Add(
      "neighbour", {.name = "neighbour_p99_idle_vs_busy", .is_latency = true},
      [&] { return During(restore, decode); }, decode));
  return subject.engine->Restore(subject.prompt, Tier::kRam);
}

absl::Status MeasureGpuSpeed(const TempDir& dir, const SpeedOptions& speed_options,
                             SpeedReport& report) {
  const GpuOptions options{speed_options.prefix, speed_options.pairs, speed_options.weights,
                           speed_options.steps};
  GpuSpeeds speeds;
  for (const char* copy : {"dma", "kernel", "auto"}) {
    KVTIER_ASSIGN_OR_RETURN(const auto rig, Rig::Create(dir.path(), {.copy = copy}));
    report.gpu = rig->device().name();
    if (const absl::Status possible = rig->CheckPossible("direct"); !possible.ok()) {
      report.not_measured =
          fmt::format("the GPU ratios, for which see kvtier-bench gpu: {}", Message(possible));
      break;
    }
    KVTIER_RETURN_IF_ERROR(MeasureCopies(*rig, options, {&kUsualPiece, 1}, speeds));
    KVTIER_RETURN_IF_ERROR(MeasureNeighbour(*rig, options, speeds));
    KVTIER_RETURN_IF_ERROR(MeasureGpuTier(*rig, options, speeds));
  }
  report.comparisons.insert(report.comparisons.end(), speeds.comparisons.begin(),
                            speeds.comparisons.end());
  return absl::OkStatus();
}

}  // namespace kvtier::bench
