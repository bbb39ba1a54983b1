#include "bench/commands.h"

int main(int argc, char** argv) {
  using namespace kvtier;
  Command program("kvtier-bench", "Workloads and measurements for kvtier.");
  std::vector<std::pair<Command, bench::Runner>> commands;
  const auto add = [&](const char* name, bench::Runner (*define)(Command), const char* help) {
    const Command command = program.Subcommand(name, help);
    commands.emplace_back(command, define(command));
  };
  add("replay", bench::DefineReplay,
      "Send a trace through a running daemon, comparing every restored byte");
  add("simulate", bench::DefineSimulate,
      "Compare policies and sizes on the daemon's core, with modelled devices");
  add("fleet", bench::DefineFleet,
      "Model many nodes on copies of a trace, with and without a router and a shared store");
  add("speed", bench::DefineSpeed, "Time restores and publishes against this machine's own limits");
  add("gpu", bench::DefineGpu,
      "Check and time every path to this machine's GPUs, and print one page");
  add("gate", bench::DefineGate,
      "Decide whether a candidate is promoted: exit 0 if so, 1 if not, 3 for no verdict");
  add("scale", bench::DefineScale,
      "Measure growth up to a million segments, and write amplification");
  add("demo", bench::DefineDemo, "Serve generated conversations across a crash of the daemon");
  if (const std::optional<int> code = program.Parse(argc, argv)) return *code;
  for (const auto& [command, run] : commands) {
    if (command.chosen()) return run();
  }
  return kExitUsage;
}
