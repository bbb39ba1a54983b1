add_subdirectory(harness)
add_subdirectory(gate)

kvtier_library(kvtier_simulator
  SOURCES simulate/fleet.cc simulate/generators.cc simulate/modelled_tiers.cc simulate/prefix_runs.cc
          simulate/rivals.cc simulate/simulation.cc
  PUBLIC kvtier_cache kvtier_harness kvtier_storage
  PRIVATE PkgConfig::xxhash)

file(GLOB commands CONFIGURE_DEPENDS gpu/*.cc replay/*.cc speed/*.cc)
add_executable(kvtier-bench
  main.cc harness/trace_flags.cc simulate/command.cc simulate/fleet_command.cc
  simulate/model_flags.cc simulate/plot.cc simulate/results.cc ${commands})
target_link_libraries(kvtier-bench PRIVATE kvtier_simulator kvtier_client kvtier_command_line kvtier_meter
                      kvtier_gate nlohmann_json::nlohmann_json PkgConfig::uring)
add_dependencies(kvtier-bench kvtierd)
