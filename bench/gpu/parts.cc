#include "bench/gpu/parts.h"

#include <functional>

#include "base/errors.h"
#include "base/text.h"
#include "bench/gpu/checks.h"
#include "bench/gpu/machine.h"
#include "bench/gpu/speeds.h"

namespace kvtier::bench {
namespace {

// From tensor parallelism over eight GPUs to a block-major cache.
constexpr std::array kPieces = {KiB(4), KiB(16), kUsualPiece, KiB(256), MiB(2)};

using Check = std::function<absl::StatusOr<std::string>(Rig&, const GpuOptions&)>;
using Measure = std::function<absl::Status(Rig&, const GpuOptions&, GpuSpeeds&)>;

// A setup, and the path that it is there to try. Without one, it tries what kvtier chooses.
struct Way {
  std::string name;
  Setup setup;
  std::string_view path;
};

struct Part {
  std::string name;
  Way way;
  Check check;  // Either this or `measure`.
  Measure measure;
  bool has_victim = false;
};

std::vector<Part> ListParts() {
  const Way defaults{"defaults"};
  const Way handle{"handle", {}, "direct"};
  const Way fd{"fd", {.allocation = Allocation::kShareable}, "direct"};
  const Way dma{"dma", {.copy = "dma"}, "direct"};
  const Way kernel{"kernel", {.copy = "kernel"}, "direct"};
  const Way staged{"staged", {.copy = "staged"}, "staged"};
  const Way host{"host", {.copy = "host"}, "host"};
  const Way small{"small", {.piece = KiB(4)}};
  const Way unshareable{"private", {.allocation = Allocation::kPrivate}};
  const Way no_gpu{"no-gpu", {.piece = KiB(4), .daemon_sees_gpus = false}};

  std::vector<Part> parts;
  const auto add = [&](const std::string& group, const std::vector<Way>& ways, Part part) {
    for (const Way& way : ways) {
      part.name = group + "-" + way.name;
      part.way = way;
      part.way.setup.apart = group.starts_with("apart");
      parts.push_back(part);
    }
  };
  add("share", {defaults, handle, fd, kernel, staged, host, small, unshareable, no_gpu},
      {.check = CheckRoundTrip});
  add("layers", {handle, staged, host}, {.check = CheckLayers});
  add("tier", {handle}, {.check = CheckGpuTier});
  add("ssd", {defaults}, {.check = CheckSsdAfterKill});
  add("kill-daemon", {handle, fd, staged, host}, {.check = CheckKilledDaemon});
  add("stop-daemon", {handle, fd, staged, host}, {.check = CheckStoppedDaemon});
  add("kill-worker", {handle, fd, staged, host}, {.has_victim = true});
  add("apart-share", {defaults, fd, staged, host, unshareable, no_gpu}, {.check = CheckRoundTrip});
  add("apart-layers", {fd}, {.check = CheckLayers});
  add("apart-tier", {fd, staged}, {.check = CheckGpuTier});
  add("apart-ssd", {defaults}, {.check = CheckSsdAfterKill});
  add("apart-kill", {fd}, {.check = CheckKilledDaemon});
  const Way automatic{"auto"};
  add("speed", {automatic, dma, kernel, staged, host},
      {.measure = [](Rig& rig, const GpuOptions& options, GpuSpeeds& speeds) {
        return MeasureCopies(rig, options, kPieces, speeds);
      }});
  add("speed", {{"tier", {}, "direct"}}, {.measure = MeasureGpuTier});
  add("neighbour", {automatic, dma, kernel, staged, host}, {.measure = MeasureNeighbour});
  return parts;
}

absl::StatusOr<Part> FindPart(std::string_view name) {
  for (const Part& part : ListParts()) {
    if (part.name == name) return part;
  }
  return Invalid("there is no part {}", Quoted(name));
}

// Fills in all of `result` but a failure.
absl::Status Run(const Part& part, Rig& rig, const GpuOptions& options, PartResult& result) {
  absl::Status possible = rig.CheckPossible(part.way.path);
  if (part.has_victim && rig.is_exclusive())
    possible.Update(absl::UnavailableError("exclusive-process mode allows no second worker"));
  if (!possible.ok()) {
    result.verdict = Verdict::kNotRun;
    result.detail = Message(possible);
    return absl::OkStatus();
  }
  result.verdict = Verdict::kPassed;
  if (part.measure) {
    GpuSpeeds speeds;
    KVTIER_RETURN_IF_ERROR(part.measure(rig, options, speeds));
    result.figures = std::move(speeds.figures);
    result.detail = "the bytes were right; the speeds are below";
  } else if (part.has_victim) {
    const std::string victim = part.name + std::string(kVictimSuffix);
    KVTIER_ASSIGN_OR_RETURN(
        result.detail, CheckKilledWorker(rig, options, CommandFor(victim, rig.dir(), options)));
  } else {
    KVTIER_ASSIGN_OR_RETURN(result.detail, part.check(rig, options));
  }
  return absl::OkStatus();
}

}  // namespace

std::vector<std::string> PartNames() {
  std::vector<std::string> names;
  for (const Part& part : ListParts()) names.push_back(part.name);
  return names;
}

std::vector<std::string> CommandFor(std::string_view name, const std::string& dir,
                                    const GpuOptions& options) {
  return {ProgramPath("kvtier-bench"),
          "gpu",
          "--part",
          std::string(name),
          "--dir",
          dir,
          "--prefix",
          SizeFlag(options.prefix),
          "--weights",
          SizeFlag(options.weights),
          "--pairs",
          std::to_string(options.pairs),
          "--steps",
          std::to_string(options.steps)};
}

PartResult RunPart(const std::string& name, const std::string& dir, const GpuOptions& options) {
  if (name == kMachinePart) return DescribeMachine();
  PartResult result;
  std::unique_ptr<Rig> rig;
  const absl::Status status = [&]() -> absl::Status {
    KVTIER_ASSIGN_OR_RETURN(const Part part, FindPart(name));
    KVTIER_ASSIGN_OR_RETURN(rig, Rig::Create(dir, part.way.setup));
    return Run(part, *rig, options, result);
  }();
  if (status.ok()) return result;
  const std::string logged = rig ? rig->LastLogLine() : "";
  return {.detail = fmt::format("{}{}{}", Message(status),
                                logged.empty() ? "" : "; the daemon's log ends: ", logged)};
}

absl::Status RunVictim(std::string_view part, const std::string& dir, const GpuOptions& options) {
  KVTIER_ASSIGN_OR_RETURN(const Part killer, FindPart(part));
  KVTIER_ASSIGN_OR_RETURN(const auto rig, Rig::Create(dir, killer.way.setup));
  return TransferUntilKilled(*rig, options);
}

}  // namespace kvtier::bench
