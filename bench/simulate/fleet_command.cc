// `kvtier-bench fleet`: one size of fleet, with and without a router and a shared store.
#include <nlohmann/json.hpp>

#include "base/errors.h"
#include "base/size_text.h"
#include "base/text.h"
#include "bench/commands.h"
#include "bench/simulate/fleet.h"
#include "bench/simulate/model_flags.h"

namespace kvtier::bench {
namespace {

constexpr uint64_t kMostNodes = 4096;

struct FleetFlags {
  TraceFlags source;
  ModelFlags model;
  uint64_t nodes = 8;
  uint64_t nodes_per_copy = 8;
  uint64_t gpus = 8;
  Bytes cache = GiB(256);
  Bytes store = GiB(512);
  bool json = false;
};

struct FleetRow {
  Fleet fleet;
  FleetResult result;
};

std::string FleetText(const std::vector<FleetRow>& rows, double seconds) {
  constexpr const char* kRow = "{:<8}{:<7}{:>7}{:>8}{:>12}{:>13}{:>11}{:>11}{:>9}{:>9}\n";
  const auto rate = [](Bytes bytes, double over) {
    return fmt::format("{:.1f}", static_cast<double>(bytes.count()) / 1e9 / over);
  };
  std::string text = fmt::format(kRow, "router", "store", "hits", "local", "fetch GB/s",
                                 "upload GB/s", "peak GB/s", "changes/s", "busiest", "wait s");
  for (const auto& [fleet, result] : rows) {
    text += fmt::format(
        kRow, fleet.routed ? "prefix" : "random", fleet.store > Bytes(0) ? "yes" : "no",
        Percent((result.local_hits + result.store_hits).count(), result.input.count()),
        Percent(result.local_hits.count(), result.input.count()), rate(result.fetched, seconds),
        rate(result.uploaded, seconds), rate(result.busiest_minute, std::min(seconds, 60.0)),
        fmt::format("{:.0f}", static_cast<double>(result.changes) / seconds),
        fmt::format("{:.2f}", result.imbalance), fmt::format("{:.2f}", result.wait_seconds));
  }
  return text +
         "\nAll is modelled, and rates are of the whole fleet. The peak is the busiest minute's. "
         "Changes\nare blocks that enter or leave a node. Busiest is one node's prefill time over "
         "the mean.\n";
}

std::string FleetJson(const std::vector<FleetRow>& rows, double seconds) {
  nlohmann::ordered_json list;
  for (const auto& [fleet, result] : rows) {
    list.push_back({{"modelled", true},
                    {"nodes", fleet.nodes},
                    {"copies", fleet.copies},
                    {"routed", fleet.routed},
                    {"store_bytes", fleet.store.count()},
                    {"seconds", seconds},
                    {"input_tokens", result.input.count()},
                    {"local_hit_tokens", result.local_hits.count()},
                    {"store_hit_tokens", result.store_hits.count()},
                    {"fetched_bytes", result.fetched.count()},
                    {"uploaded_bytes", result.uploaded.count()},
                    {"busiest_minute_bytes", result.busiest_minute.count()},
                    {"changed_blocks", result.changes},
                    {"imbalance", result.imbalance},
                    {"mean_wait_seconds", result.wait_seconds}});
  }
  return list.dump(2) + "\n";
}

absl::Status CompareFleets(const FleetFlags& flags) {
  KVTIER_ASSIGN_OR_RETURN(const Workload workload, flags.model.Read(flags.source));
  const PrefixRuns runs = PrefixRuns::Of(workload.trace);
  Fleet fleet{.nodes = static_cast<uint32_t>(flags.nodes),
              .copies = static_cast<uint32_t>(flags.nodes / flags.nodes_per_copy),
              .cache = flags.cache,
              .gpus = static_cast<uint32_t>(flags.gpus)};
  std::vector<FleetRow> rows;
  for (const bool routed : {false, true}) {
    for (const Bytes store : {Bytes(), flags.store * flags.nodes}) {
      fleet.routed = routed;
      fleet.store = store;
      rows.push_back({fleet, SimulateFleet(workload, runs, fleet)});
    }
  }
  const double seconds = std::max(Seconds(workload.trace.back().time), 1.0);
  if (flags.json) {
    fmt::print("{}", FleetJson(rows, seconds));
  } else {
    fmt::print("{} x {} on {} nodes of {}, with a store of {}\n{}{}", fleet.copies,
               Quoted(workload.name), fleet.nodes, FormatSize(fleet.cache), FormatSize(fleet.store),
               CostsText(workload), FleetText(rows, seconds));
  }
  return absl::OkStatus();
}

absl::Status CheckFleetFlags(const FleetFlags& flags) {
  if (flags.nodes % flags.nodes_per_copy != 0)
    return Invalid("--nodes {} is not a multiple of --nodes-per-copy {}; change either",
                   flags.nodes, flags.nodes_per_copy);
  if (flags.store == Bytes(0) || flags.store > GiB(1 << 20))
    return Invalid("--store is {}; it must be above 0 and at most 1 PiB", FormatSize(flags.store));
  return absl::OkStatus();
}

}  // namespace

Runner DefineFleet(Command command) {
  const auto flags = std::make_shared<FleetFlags>();
  flags->source.AddTo(command, Command::kRequired);
  command.Option("--nodes", flags->nodes, 1, kMostNodes, "Nodes in the fleet");
  command.Option("--nodes-per-copy", flags->nodes_per_copy, 1, kMostNodes,
                 "The fleet gets one copy of the trace for this many nodes");
  command.Option("--gpus", flags->gpus, 1, 1024, "GPUs that share each node's prefills");
  command.Option("--cache", flags->cache, "Size of each node's cache");
  command.Option("--store", flags->store, "Size of the shared store, for each node");
  flags->model.AddTo(command);
  command.Flag("--json", flags->json, "Print JSON");
  return [command, flags] {
    const absl::Status usable = CheckFleetFlags(*flags);
    return usable.ok() ? command.Finish(CompareFleets(*flags)) : command.UsageError(usable);
  };
}

}  // namespace kvtier::bench
