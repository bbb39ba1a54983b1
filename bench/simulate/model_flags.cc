#include "bench/simulate/model_flags.h"

#include <fmt/format.h>

#include <filesystem>

#include "base/errors.h"
#include "base/limits.h"
#include "base/size_text.h"

namespace kvtier::bench {
namespace {

// About those of an 8B model on one GPU.
constexpr Bytes kUsualBytes = KiB(128);
constexpr std::chrono::microseconds kUsualPrefill{200};

}  // namespace

void ModelFlags::AddTo(Command& command) {
  command.Option("--bytes-per-token", bytes_per_token, 1, kMaxSegmentBytes.count(),
                 "KV size of one token (default: as recorded, or 131072)");
  command.Option("--prefill-us", prefill_us, 1, 3'600'000'000,
                 "Microseconds to prefill a prompt's first token; at 32K tokens one takes twice "
                 "that (default: as recorded, or 200)");
}

ModelCosts ModelFlags::Usual() const {
  return {bytes_per_token == 0 ? kUsualBytes : Bytes(bytes_per_token),
          prefill_us == 0 ? kUsualPrefill : std::chrono::microseconds(prefill_us)};
}

absl::StatusOr<Workload> ModelFlags::Read(const TraceFlags& source) const {
  TraceFacts facts;
  KVTIER_ASSIGN_OR_RETURN(Trace trace, source.Read(facts));
  Workload workload{std::filesystem::path(source.path).filename(), std::move(trace), facts.block,
                    facts.models};
  for (ModelCosts& model : workload.models) {
    if (bytes_per_token > 0 || model.per_token == Bytes(0)) {
      model.per_token = Usual().per_token;
      workload.assumes_bytes = bytes_per_token == 0;
    }
    if (prefill_us > 0 || model.prefill_per_token == Duration()) {
      model = {model.per_token, Usual().prefill_per_token};
      workload.assumes_prefill = prefill_us == 0;
    }
  }
  if (workload.assumes_bytes) {
    fmt::print(stderr,
               "Assuming {} a token where the trace gives no size. Hit rates depend on it, so set "
               "--bytes-per-token to your model's.\n",
               FormatSize(kUsualBytes));
  }
  if (workload.assumes_prefill) {
    fmt::print(stderr,
               "Assuming {} us of prefill a token where the trace gives no cost. Times depend on "
               "it, so set --prefill-us to your engine's.\n",
               kUsualPrefill.count());
  }
  return workload;
}

std::string CostsText(const Workload& workload) {
  std::vector<std::string> sizes;
  std::vector<std::string> times;
  for (const ModelCosts& model : workload.models) {
    sizes.push_back(FormatSize(model.per_token));
    times.push_back(fmt::format("{:.1f} us", Seconds(model.prefill_per_token) * 1e6));
  }
  const auto note = [&](bool assumed) {
    if (!assumed) return "";
    return workload.models.size() == 1 ? " (assumed)" : " (some assumed)";
  };
  return fmt::format("A token takes {}{}, and its prefill at least {}{}.\n",
                     fmt::join(sizes, " or "), note(workload.assumes_bytes),
                     fmt::join(times, " or "), note(workload.assumes_prefill));
}

}  // namespace kvtier::bench
