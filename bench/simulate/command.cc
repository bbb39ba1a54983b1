#include "bench/simulate/command.h"

#include <filesystem>
#include <fstream>

#include "base/errors.h"
#include "base/limits.h"

namespace kvtier::bench {

SimulateCommand::SimulateCommand(Command& program)
    : command_(program.Subcommand(
          "simulate", "Compare policies and sizes on the daemon's core, with modelled devices")) {
  source_.AddTo(command_, Command::kOptional);
  std::vector<std::string> names = GeneratorNames();
  names.emplace_back("all");
  command_.List("--generate", generators_, names, "Generated traffic instead of a trace");
  command_.Option("--seed", seed_, 0, UINT64_MAX, "For the generators");
  command_.List("--ram", rams_, "Sizes of the RAM tier");
  command_.List("--ssd", ssds_, "Budgets of the SSD tier, which is off at 0");
  command_.List("--policy", policies_, policies_, "Policies to run (default: both)");
  command_.Option("--bytes-per-token", bytes_per_token_, 1, kMaxSegmentBytes.count(),
                  "KV size of one token");
  command_.Option(
      "--prefill-us", prefill_us_, 1, 3'600'000'000,
      "Microseconds to prefill a prompt's first token; at 32K tokens one takes twice that");
  command_.Option("--ram-speed", node_.speeds.ram, "Copied between RAM and a worker in a second");
  command_.Option("--ssd-read-speed", node_.speeds.ssd_read, "Read from the SSD in a second");
  command_.Option("--ssd-write-speed", node_.speeds.ssd_write, "Written to the SSD in a second");
  command_.Option("--ssd-writes-per-day", node_.policy.writes_per_day, "As for kvtierd");
  command_.Option("--goodput-ttft-ms", good_ttft_ms_, 1, 3'600'000,
                  "Longest TTFT of a good request");
  command_.Flag("--ideal-devices", node_.ideal_devices,
                "Instant transfers, no metadata and no declined hit; implies --settle");
  command_.Flag("--settle", node_.settle, "Finish each request and its writes before the next");
  command_.Flag("--reproducible", node_.policy.fixed_costs,
                "Keep the default costs, as kvtierd --reproducible does");
  command_.Option("--plot", plot_, "Also draw the results into this SVG file");
  command_.Flag("--json", json_, "Print JSON");
}

absl::Status SimulateCommand::CheckFlags() const {
  if (source_.path.empty() == generators_.empty())
    return Invalid("simulate needs either a TRACE or --generate, such as --generate all");
  const DeviceSpeeds& speeds = node_.speeds;
  if (std::min({speeds.ram, speeds.ssd_read, speeds.ssd_write}) < MiB(1))
    return Invalid("a speed must be at least 1MiB");
  return absl::OkStatus();
}

absl::StatusOr<std::vector<Workload>> SimulateCommand::Workloads() const {
  const ModelCosts model{Bytes(bytes_per_token_), std::chrono::microseconds(prefill_us_)};
  std::vector<Workload> workloads;
  if (generators_.empty()) {
    KVTIER_ASSIGN_OR_RETURN(Trace trace, source_.Read());
    workloads.push_back({std::filesystem::path(source_.path).filename(),
                         std::move(trace),
                         Tokens(source_.block_tokens),
                         {model}});
  }
  for (const std::string& name :
       std::ranges::count(generators_, "all") > 0 ? GeneratorNames() : generators_) {
    Trace& trace = workloads.emplace_back(Generate(name, seed_, model)).trace;
    if (source_.requests > 0 && source_.requests < trace.size()) trace.resize(source_.requests);
  }
  return workloads;
}

absl::Status SimulateCommand::Sweep() const {
  KVTIER_ASSIGN_OR_RETURN(const std::vector<Workload> workloads, Workloads());
  std::vector<SimulatedCell> cells;
  SimulatedNode node = node_;
  node.policy.prefill_per_token = std::chrono::microseconds(prefill_us_);
  for (const Workload& workload : workloads) {
    for (const Bytes ram : rams_) {
      for (const Bytes ssd : ssds_) {
        for (const std::string& policy : policies_) {
          node.ram = ram;
          node.ssd = ssd;
          node.policy.kind =
              policy == Name(PolicyKind::kLru) ? PolicyKind::kLru : PolicyKind::kBenefit;
          KVTIER_ASSIGN_OR_RETURN(SimulationResult result, Simulate(workload, node));
          cells.push_back({workload.name, node, std::move(result)});
        }
      }
    }
  }
  const std::chrono::milliseconds good_ttft(good_ttft_ms_);
  fmt::print("{}", json_ ? ToJson(cells, good_ttft) : ToText(cells, good_ttft));
  if (!plot_.empty() && !(std::ofstream(plot_) << ToSvg(cells) << std::flush))
    return SystemError(errno, "cannot write --plot {}", plot_);
  return absl::OkStatus();
}

int SimulateCommand::Run() {
  const absl::Status usable = CheckFlags();
  return usable.ok() ? command_.Finish(Sweep()) : command_.UsageError(usable);
}

}  // namespace kvtier::bench
