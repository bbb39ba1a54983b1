#include "bench/gpu/speeds.h"

#include <future>

#include "base/errors.h"
#include "bench/gpu/checks.h"
#include "bench/gpu/decoder.h"
#include "bench/speed/speed.h"

namespace kvtier::bench {
namespace {

using Work = absl::FunctionRef<absl::Status()>;

// An engine whose prompt is stored, and whose daemon has nothing left to do in the background.
class Subject {
 public:
  static absl::StatusOr<Subject> Create(const Rig& rig, const GpuOptions& options, Bytes piece,
                                        GpuSpeeds& speeds) {
    Subject subject(rig, options, piece, speeds);
    KVTIER_ASSIGN_OR_RETURN(subject.engine_,
                            Engine::Create(rig.runtime_dir(), rig.device(), rig.setup().allocation,
                                           options.prefix, piece));
    KVTIER_RETURN_IF_ERROR(subject.engine_->Store(subject.prompt));
    KVTIER_ASSIGN_OR_RETURN(const v1::GpuPath path, rig.ConfirmPath(*subject.engine_, piece));
    subject.path_ = path.path();
    KVTIER_RETURN_IF_ERROR(Eventually([&]() -> absl::Status {
      KVTIER_ASSIGN_OR_RETURN(const v1::StatusReply status, rig.daemon().admin.Status());
      const Bytes ready(path.path() == "host" ? status.arena_touched_bytes()
                                              : status.arena_pinned_bytes());
      return ready == RamFor(options)
                 ? absl::OkStatus()
                 : absl::InternalError("the daemon has not touched and pinned all of its RAM tier");
    }));
    return subject;
  }

  static Bytes RamFor(const GpuOptions& options) { return options.prefix * 2; }

  absl::Status CompareWithLargeCopy(const std::string& measure, bool to_device, Work work) {
    KVTIER_RETURN_IF_ERROR(engine_->cache().Drain());
    KVTIER_ASSIGN_OR_RETURN(
        const Comparison result,
        Add(
            fmt::format("gpu_{}_vs_pinned_copy", measure),
            [&] { return TimeIt(&rig_.daemon().process, work); },
            [&] {
              return TimeIt(nullptr, [&] { return engine_->cache().OneLargeCopy(to_device); });
            }));
    const double gigabytes = static_cast<double>(options_.prefix.count()) / 1e9;
    AddFigure(measure, gigabytes / result.ours.seconds, gigabytes / result.baseline.seconds,
              result.ratio);
    return absl::OkStatus();
  }

  absl::Status CompareSteps(Measurement busy, Measurement idle) {
    KVTIER_ASSIGN_OR_RETURN(const Comparison result, Add("neighbour_p99_idle_vs_busy", busy, idle));
    speeds_.comparisons.back().is_latency = true;
    AddFigure("neighbour", result.ours.seconds * 1e3, result.baseline.seconds * 1e3,
              1 / result.ratio);
    return absl::OkStatus();
  }

  Engine& engine() const { return *engine_; }

  Prompt prompt;

 private:
  Subject(const Rig& rig, const GpuOptions& options, Bytes piece, GpuSpeeds& speeds)
      : rig_(rig), options_(options), piece_(piece), speeds_(speeds) {}

  absl::StatusOr<Comparison> Add(const std::string& name, Measurement ours, Measurement baseline) {
    const std::string& copy = rig_.setup().copy;
    KVTIER_ASSIGN_OR_RETURN(const Comparison result,
                            Compare(copy == "dma" ? name : name + "_" + copy,
                                    engine_->cache().segment(), options_.pairs, ours, baseline));
    return speeds_.comparisons.emplace_back(result);
  }

  void AddFigure(const std::string& measure, double ours, double baseline, double ratio) {
    speeds_.figures.push_back(
        {measure, rig_.setup().copy, path_, piece_.count(), ours, baseline, ratio});
  }

  const Rig& rig_;
  const GpuOptions& options_;
  Bytes piece_;
  GpuSpeeds& speeds_;
  std::unique_ptr<Engine> engine_;
  std::string path_;
};

absl::StatusOr<Sample> DecodeDuring(Work restore, const Decoder& decoder, size_t steps) {
  std::stop_source stop;
  auto restores = std::async(std::launch::async, [&] {
    absl::Status status;
    while (status.ok() && !stop.stop_requested()) status = restore();
    return status;
  });
  absl::StatusOr<Sample> p99 = decoder.P99OfSteps(steps);
  stop.request_stop();
  KVTIER_RETURN_IF_ERROR(restores.get());
  return p99;
}

}  // namespace

absl::Status MeasureCopies(Rig& rig, const GpuOptions& options, std::span<const Bytes> pieces,
                           GpuSpeeds& speeds) {
  KVTIER_RETURN_IF_ERROR(rig.StartDaemon(Subject::RamFor(options)));
  for (const Bytes piece : pieces) {
    KVTIER_ASSIGN_OR_RETURN(Subject subject, Subject::Create(rig, options, piece, speeds));
    Engine& engine = subject.engine();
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
  KVTIER_RETURN_IF_ERROR(
      rig.StartDaemon(Subject::RamFor(options),
                      {"--gpu", SizeFlag(options.prefix), "--gpu-device", rig.device().uuid()}));
  KVTIER_ASSIGN_OR_RETURN(Subject subject, Subject::Create(rig, options, kUsualPiece, speeds));
  Engine& engine = subject.engine();
  KVTIER_RETURN_IF_ERROR(Promote(engine, subject.prompt));
  KVTIER_RETURN_IF_ERROR(subject.CompareWithLargeCopy(
      "tier", /*to_device=*/true, [&] { return engine.Load(subject.prompt, Tier::kGpu); }));
  return engine.Restore(subject.prompt, Tier::kGpu);
}

absl::Status MeasureNeighbour(Rig& rig, const GpuOptions& options, GpuSpeeds& speeds) {
  KVTIER_RETURN_IF_ERROR(rig.StartDaemon(Subject::RamFor(options)));
  KVTIER_ASSIGN_OR_RETURN(Subject subject, Subject::Create(rig, options, kUsualPiece, speeds));
  KVTIER_ASSIGN_OR_RETURN(const Decoder decoder, Decoder::Create(rig.device(), options.weights));
  const auto restore = [&] { return subject.engine().Load(subject.prompt, Tier::kRam); };
  KVTIER_RETURN_IF_ERROR(
      subject.CompareSteps([&] { return DecodeDuring(restore, decoder, options.steps); },
                           [&] { return decoder.P99OfSteps(options.steps); }));
  return subject.engine().Restore(subject.prompt, Tier::kRam);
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
