// `kvtier-bench simulate`: every combination of the workloads, sizes and policies that it is given.
#include <fstream>

#include "base/errors.h"
#include "bench/commands.h"
#include "bench/simulate/model_flags.h"
#include "bench/simulate/results.h"
#include "bench/simulate/rivals.h"

namespace kvtier::bench {
namespace {

struct SimulateFlags {
  TraceFlags source;
  std::vector<std::string> generators;
  uint64_t seed = 1;
  std::vector<Bytes> rams = {GiB(16)};
  std::vector<Bytes> ssds = {GiB(128)};
  std::vector<std::string> policies = {"lru", "benefit"};
  ModelFlags model;
  uint64_t good_ttft_ms = 2000;
  SimulatedNode node;
  std::string plot;
  bool json = false;
};

bool IsRival(const std::string& policy) { return std::ranges::count(RivalNames(), policy) > 0; }

absl::Status CheckFlags(const SimulateFlags& flags) {
  if (const auto rival = std::ranges::find_if(flags.policies, IsRival);
      rival != flags.policies.end() && !flags.node.ideal_devices)
    return Invalid("--policy {} models no devices, so it needs --ideal-devices", *rival);
  if (flags.source.path.empty() == flags.generators.empty())
    return Invalid("simulate needs either a TRACE or --generate, such as --generate all");
  const DeviceSpeeds& speeds = flags.node.speeds;
  if (std::min({speeds.ram, speeds.ssd_read, speeds.ssd_write}) < MiB(1))
    return Invalid("a speed must be at least 1MiB");
  return absl::OkStatus();
}

absl::StatusOr<std::vector<Workload>> Workloads(const SimulateFlags& flags) {
  std::vector<Workload> workloads;
  if (flags.generators.empty()) {
    KVTIER_ASSIGN_OR_RETURN(workloads.emplace_back(), flags.model.Read(flags.source));
  }
  for (const std::string& name :
       std::ranges::count(flags.generators, "all") > 0 ? GeneratorNames() : flags.generators) {
    Trace& trace = workloads.emplace_back(Generate(name, flags.seed, flags.model.Usual())).trace;
    if (flags.source.requests > 0 && flags.source.requests < trace.size())
      trace.resize(flags.source.requests);
  }
  return workloads;
}

absl::Status Sweep(const SimulateFlags& flags) {
  KVTIER_ASSIGN_OR_RETURN(const std::vector<Workload> workloads, Workloads(flags));
  std::vector<SimulatedCell> cells;
  SimulatedNode node = flags.node;
  for (const Workload& workload : workloads) {
    node.policy.prefill_per_token =
        (flags.generators.empty() ? workload.models.front() : flags.model.Usual())
            .prefill_per_token;
    for (const Bytes ram : flags.rams) {
      for (const Bytes ssd : flags.ssds) {
        for (const std::string& policy : flags.policies) {
          node.ram = ram;
          node.ssd = ssd;
          node.policy.kind =
              policy == Name(PolicyKind::kLru) ? PolicyKind::kLru : PolicyKind::kBenefit;
          KVTIER_ASSIGN_OR_RETURN(
              SimulationResult result,
              IsRival(policy) ? SimulateRival(policy, workload, node) : Simulate(workload, node));
          cells.push_back({&workload, policy, node, std::move(result)});
        }
      }
    }
  }
  const std::chrono::milliseconds good_ttft(flags.good_ttft_ms);
  fmt::print("{}", flags.json ? ToJson(cells, good_ttft) : ToText(cells, good_ttft));
  if (!flags.plot.empty() && !(std::ofstream(flags.plot) << ToSvg(cells) << std::flush))
    return SystemError(errno, "cannot write --plot {}", flags.plot);
  return absl::OkStatus();
}

}  // namespace

Runner DefineSimulate(Command command) {
  const auto flags = std::make_shared<SimulateFlags>();
  flags->source.AddTo(command, Command::kOptional);
  std::vector<std::string> names = GeneratorNames();
  names.emplace_back("all");
  command.List("--generate", flags->generators, names, "Generated traffic instead of a trace");
  command.Option("--seed", flags->seed, 0, UINT64_MAX, "For the generators");
  command.List("--ram", flags->rams, "Sizes of the RAM tier");
  command.List("--ssd", flags->ssds, "Budgets of the SSD tier, which is off at 0");
  std::vector<std::string> policies = RivalNames();
  policies.insert(policies.begin(), flags->policies.begin(), flags->policies.end());
  command.List("--policy", flags->policies, policies, "Policies to run (default: lru and benefit)");
  flags->model.AddTo(command);
  command.Option("--ram-speed", flags->node.speeds.ram,
                 "Copied between RAM and a worker in a second");
  command.Option("--ssd-read-speed", flags->node.speeds.ssd_read, "Read from the SSD in a second");
  command.Option("--ssd-write-speed", flags->node.speeds.ssd_write,
                 "Written to the SSD in a second");
  command.Option("--ssd-writes-per-day", flags->node.policy.writes_per_day, "As for kvtierd");
  command.Option("--goodput-ttft-ms", flags->good_ttft_ms, 1, 3'600'000,
                 "Longest TTFT of a good request");
  command.Flag("--ideal-devices", flags->node.ideal_devices,
               "Instant transfers, no metadata and no declined hit; implies --settle");
  command.Flag("--settle", flags->node.settle,
               "Finish each request and its writes before the next");
  command.Flag("--reproducible", flags->node.policy.fixed_costs,
               "Keep the default costs, as kvtierd --reproducible does");
  command.Option("--plot", flags->plot, "Also draw the results into this SVG file");
  command.Flag("--json", flags->json, "Print JSON");
  return [command, flags] {
    const absl::Status usable = CheckFlags(*flags);
    return usable.ok() ? command.Finish(Sweep(*flags)) : command.UsageError(usable);
  };
}

}  // namespace kvtier::bench
