#include <csignal>
#include <functional>

#include "base/errors.h"
#include "base/text.h"
#include "bench/gpu/checks.h"

namespace kvtier::bench {
namespace {

// From tensor parallelism over eight GPUs to a block-major cache.
constexpr std::array kPieces = {KiB(4), KiB(16), kUsualPiece, KiB(256), MiB(2)};

// A part's name with this after it names the worker that the part kills.
constexpr const char* kVictimSuffix = "-victim";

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

  const Check kill_daemon = [](Rig& rig, const GpuOptions& options) {
    return CheckSignalledDaemon(rig, options, SIGKILL);
  };
  const Check stop_daemon = [](Rig& rig, const GpuOptions& options) {
    return CheckSignalledDaemon(rig, options, SIGSTOP);
  };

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
  add("kill-daemon", {handle, fd, staged, host}, {.check = kill_daemon});
  add("stop-daemon", {handle, fd, staged, host}, {.check = stop_daemon});
  add("kill-worker", {handle, fd, staged, host}, {.has_victim = true});
  add("apart-share", {defaults, fd, staged, host, unshareable, no_gpu}, {.check = CheckRoundTrip});
  add("apart-layers", {fd}, {.check = CheckLayers});
  add("apart-tier", {fd, staged}, {.check = CheckGpuTier});
  add("apart-ssd", {defaults}, {.check = CheckSsdAfterKill});
  add("apart-kill", {fd}, {.check = kill_daemon});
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
    if (name == part.name || (part.has_victim && name == part.name + kVictimSuffix)) return part;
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
    KVTIER_ASSIGN_OR_RETURN(result.detail,
                            CheckKilledWorker(rig, options, part.name + kVictimSuffix));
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

std::vector<std::string> CommandFor(const std::string& name, const std::string& dir,
                                    const GpuOptions& options) {
  return {ProgramPath("kvtier-bench"),
          "gpu",
          "--part",
          name,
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
    return name == part.name ? Run(part, *rig, options, result)
                             : TransferUntilKilled(*rig, options);
  }();
  if (status.ok()) return result;
  const std::string logged = rig ? rig->LastLogLine() : "";
  return {.detail = fmt::format("{}{}{}", Message(status),
                                logged.empty() ? "" : "; the daemon's log ends: ", logged)};
}

}  // namespace kvtier::bench
