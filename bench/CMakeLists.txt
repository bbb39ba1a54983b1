kvtier_library(kvtier_trace SOURCES trace.cc PUBLIC kvtier_base PRIVATE nlohmann_json::nlohmann_json)

# Also used by the tests.
kvtier_library(kvtier_harness
  SOURCES chart.cc cpu_ticks.cc daemon_process.cc device_bytes.cc payload.cc process.cc statistics.cc
          temp_dir.cc workloads.cc
  PUBLIC kvtier_admin kvtier_gpu kvtier_trace)

kvtier_library(kvtier_simulator
  SOURCES simulate/generators.cc simulate/modelled_tiers.cc simulate/simulation.cc
  PUBLIC kvtier_cache kvtier_harness kvtier_storage
  PRIVATE PkgConfig::xxhash)

add_subdirectory(gate)

file(GLOB speed_sources CONFIGURE_DEPENDS speed*.cc direct_*.cc gpu/*.cc)
add_executable(kvtier-bench
  crowded_daemon.cc demo.cc main.cc replay.cc replay_worker.cc reports.cc scale.cc
  trace_flags.cc simulate/command.cc simulate/results.cc ${speed_sources})
target_link_libraries(kvtier-bench PRIVATE kvtier_simulator kvtier_client kvtier_command_line kvtier_meter
                      kvtier_gate nlohmann_json::nlohmann_json PkgConfig::uring)
# For the kernel's PTX, which gpu/ puts there as a string.
set_source_files_properties(gpu/decoder.cc PROPERTIES INCLUDE_DIRECTORIES ${PROJECT_BINARY_DIR})
add_dependencies(kvtier-bench kvtierd)
